"""Lists files with their sizes and digests, and finds those that have changed since."""

import fnmatch
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ray_smooth.utils.records import Listing, bytes_digest, file_digest

_TRUSTED_BYTES = 1 << 23  # a file of this size is read again only if its time has changed
_THREADS = 8


def describe(path: Path, digest: str) -> dict[str, Any]:
    """The entry of a file that was just written. Its time makes a large one cheap to check."""
    status = path.stat()
    entry = {"size": status.st_size, "digest": digest}
    if status.st_size >= _TRUSTED_BYTES:
        entry["mtime_ns"] = status.st_mtime_ns
    return entry


def describe_bytes(data: bytes) -> dict[str, Any]:
    """The entry of a file that will hold these bytes."""
    return {"size": len(data), "digest": bytes_digest(data)}


def list_files(folder: Path, names: Iterable[str], with_times: bool = False) -> Listing:
    def entry(name: str) -> dict[str, Any]:
        path = folder / name
        digest = file_digest(path)
        return (
            describe(path, digest)
            if with_times
            else {"size": path.stat().st_size, "digest": digest}
        )

    ordered = sorted(names)
    with ThreadPoolExecutor(_THREADS) as threads:
        return dict(zip(ordered, threads.map(entry, ordered), strict=True))


def changed_files(folder: Path, listing: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The listed files that are missing, or no longer hold the same bytes."""
    with ThreadPoolExecutor(_THREADS) as threads:
        same = threads.map(is_unchanged, [folder / name for name in listing], listing.values())
        return [name for name, unchanged in zip(listing, same, strict=True) if not unchanged]


def is_unchanged(path: Path, entry: Mapping[str, Any]) -> bool:
    if not path.is_file() or (status := path.stat()).st_size != entry["size"]:
        return False
    return status.st_mtime_ns == entry.get("mtime_ns") or file_digest(path) == entry["digest"]


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
