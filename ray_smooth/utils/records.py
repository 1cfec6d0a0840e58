"""Atomic writes, digests and format versions for everything that a run stores."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.utils.text import read_json

FORMAT_VERSION = 1


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path that becomes `path` once the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_unfinished(folder: Path) -> None:
    """What killed writers left, under our temporary names and those of safetensors."""
    for path in [*folder.rglob(".*.tmp"), *folder.rglob(".tmp*")]:
        with suppress(OSError):
            path.unlink()


def write_record(path: Path, content: dict[str, Any]) -> None:
    with atomic(path) as temporary:
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1, allow_nan=False)
        temporary.write_text(text + "\n")


def read_record(path: Path) -> dict[str, Any]:
    content = read_json(path)
    check_version(content.get("format_version"), path)
    return content


def check_version(version: object, path: Path) -> None:
    if version is None:
        raise SmoothError(f"{path} was not written by ray-smooth: it has no format version.")
    if str(version) != str(FORMAT_VERSION):
        raise SmoothError(
            f"{path} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade ray-smooth."
        )


def digest(value: Any) -> str:
    """A short fingerprint of JSON-like data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
