"""Copies a model or data from a URL into a folder, in pieces that a later run need not repeat."""

import fnmatch
import glob
import os
import re
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from ray_smooth.checkpoint.source import INDEX, SINGLE, Source
from ray_smooth.errors import SmoothError
from ray_smooth.remote.store import THREADS, Store, Stored, in_parallel
from ray_smooth.utils.progress import Progress, size
from ray_smooth.utils.records import digest

_PIECE_BYTES = 1 << 26
_MOST_HEADER_BYTES = 100_000_000  # as safetensors allows


class RemoteModel:
    """The model under a URL."""

    def __init__(self, url: str, trusted: bool) -> None:
        self._store, self._trusted = Store(url), trusted
        self._listing = _listed(self._store)
        if not self._listing:
            raise SmoothError(f"model={url} holds no files. Give the folder that has config.json.")

    @property
    def has_safetensors(self) -> bool:
        return bool(self._listing.keys() & {SINGLE, INDEX})

    def is_in(self, root: Path) -> bool:
        """Whether its weights have been downloaded there."""
        source = self._small_files(root)
        names = source.legacy_shards() or source.shards()
        return all(_is_copy(source.folder / name, self._listing.get(name)) for name in names)

    def download(self, root: Path, hollow: bool = False) -> Source:
        """With `hollow`, its safetensors files get only their headers, which a plan needs."""
        source = self._small_files(root)
        names = source.legacy_shards() or source.shards()
        if missing := [name for name in names if name not in self._listing]:
            raise SmoothError(f"{self._store.url} lacks {missing[0]}.")
        if hollow:
            in_parallel(lambda name: self._hollow(source.folder, name), names, lambda *_: None)
        else:
            _fetch(self._store, {name: self._listing[name] for name in names}, source.folder, root)
        return source

    def _small_files(self, root: Path) -> Source:
        folder = _mirror(root, self._store.url)
        source = Source(folder, None, tuple(self._listing), self._trusted)
        _remove_others(folder, self._listing)
        fetched: set[str] = set()
        while names := set(source.small_remote_files()) - fetched:  # each may name further ones
            _fetch(self._store, {name: self._listing[name] for name in sorted(names)}, folder, root)
            fetched |= names
        source.check_config()
        return source

    def _hollow(self, folder: Path, name: str) -> None:
        total = self._listing[name].size
        length = int.from_bytes(self._store.read(name, 0, min(8, total)), "little")
        with (folder / name).open("wb") as file:
            file.write(self._store.read(name, 0, min(8 + length, _MOST_HEADER_BYTES, total)))
            file.truncate(total)


def download_data(url: str, root: Path) -> str:
    """Download the file, folder or glob that a URL names, and return its local spelling."""
    url = url.rstrip("/")
    parent, _, name = url.rpartition("/")
    if not parent.endswith("/") and (stored := (store := Store(parent)).find(name)):
        _fetch(store, {name: stored}, _mirror(root, parent), root)
        return str(_mirror(root, parent) / name)
    fixed = re.split(r"/(?=[^/]*[*?\[])", url, maxsplit=1)
    store, pattern = Store(fixed[0]), "".join(fixed[1:])
    listing, folder = _listed(store), _mirror(root, fixed[0])
    # This takes at least what the glob names, which then chooses among the copies.
    loose = pattern.replace("**/", "*") or "*"
    wanted = {name: stored for name, stored in listing.items() if fnmatch.fnmatchcase(name, loose)}
    if not wanted:
        raise SmoothError(f"{url}: there is no such object, and none lies under it.")
    _remove_others(folder, listing)
    _fetch(store, wanted, folder, root)
    return f"{glob.escape(str(folder))}/{pattern}" if pattern else str(folder)


def _mirror(root: Path, url: str) -> Path:
    parts = [part for part in url.replace("://", "/").split("/") if part]
    if ".." in parts:
        raise SmoothError(f"{url} has .. in its path. Spell it without.")
    return root.joinpath(*parts)


def _listed(store: Store) -> dict[str, Stored]:
    """Its objects, without those that are hidden or whose names would lead out of a folder."""
    return {
        name: stored
        for name, stored in store.list().items()
        if not {"", "..", ".git", ".cache"} & set(name.split("/"))
    }


def _remove_others(folder: Path, listing: Mapping[str, Stored]) -> None:
    """Remove the copies of objects that are gone."""
    for path in folder.rglob("*"):
        if path.is_file() and path.relative_to(folder).as_posix() not in listing:
            path.unlink()


def _is_copy(path: Path, stored: Stored | None) -> bool:
    return path.is_file() and Stored(path.stat().st_size, path.stat().st_mtime_ns) == stored


def _fetch(store: Store, objects: Mapping[str, Stored], folder: Path, root: Path) -> None:
    """A file takes its name only when it is whole, and has its object's time."""
    folder.mkdir(parents=True, exist_ok=True)
    (root / ".partial").mkdir(exist_ok=True)
    with FileLock(root / ".lock"):
        parts = {
            name: root / ".partial" / f"{digest([store.url, name])}.{digest(vars(stored))}"
            for name, stored in objects.items()
            if not _is_copy(folder / name, stored)
        }
        for part in parts.values():
            for outdated in {*part.parent.glob(f"{part.stem}.*")} - {part}:
                outdated.unlink()
        if parts:
            _complete(store, objects, parts, root)
        for name, part in parts.items():
            if store.find(name) != objects[name]:
                part.unlink()
                raise SmoothError(f"{store.url}/{name} changed while it was read. Run again.")
            os.utime(part, ns=(objects[name].time_ns,) * 2)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            part.replace(folder / name)


def _complete(
    store: Store, objects: Mapping[str, Stored], parts: Mapping[str, Path], root: Path
) -> None:
    """Append what each part lacks. Pieces come side by side, and are written in their order."""
    pieces = []
    for name, part in parts.items():
        part.touch()
        starts = range(part.stat().st_size, objects[name].size, _PIECE_BYTES)
        pieces += [(name, at, min(_PIECE_BYTES, objects[name].size - at)) for at in starts]
    total, needed = sum(objects[name].size for name in parts), sum(piece[2] for piece in pieces)
    if needed > (free := shutil.disk_usage(root).free):
        raise SmoothError(
            f"{store.url} needs {size(needed)} in {root}, which has {size(free)} free. "
            "Make room, or choose another output_dir."
        )
    bar = Progress("download", total, "B", total - needed, lambda *_: None)
    with bar, ThreadPoolExecutor(THREADS) as threads:
        for first in range(0, len(pieces), THREADS):
            some = pieces[first : first + THREADS]
            for piece, data in zip(some, threads.map(lambda p: store.read(*p), some), strict=True):
                with parts[piece[0]].open("ab") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                bar.advance(len(data))
