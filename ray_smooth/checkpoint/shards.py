"""A checkpoint as bytes: its safetensors files, and where each tensor lies in them."""

import hashlib
import json
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open

from ray_smooth.checkpoint.source import CONVERT, INDEX, SINGLE, Source
from ray_smooth.errors import SmoothError
from ray_smooth.plan.stacked import unstack
from ray_smooth.utils.records import digest

FLOATS = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPES = FLOATS | {  # all that ray-smooth writes
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}

_BLOCK_BYTES = 1 << 22
_SAMPLED_BYTES, _SAMPLED_TENSORS = 1 << 26, 4096
_PIECES = 64  # between these sizes:
_MIN_PIECE_BYTES, _MAX_PIECE_BYTES = 1 << 25, 1 << 31
_MAX_PIECE_TENSORS = 2048  # a task holds the entry, the sites and the scales of each


@dataclass(frozen=True)
class Entry:
    """Where a tensor's bytes lie, and their stored type."""

    file: str
    start: int
    size: int
    dtype: str
    shape: tuple[int, ...]

    def parts(self) -> list["Entry"]:
        """An entry for each slice along the first axis."""
        size = self.size // self.shape[0]
        starts = range(self.start, self.start + self.size, size)
        return [Entry(self.file, start, size, self.dtype, self.shape[1:]) for start in starts]


@dataclass(frozen=True)
class Shards:
    """The safetensors files in one folder."""

    folder: Path
    entries: dict[str, Entry]
    revision: str | None = None  # on the hub, or a `Source.stamp`

    @classmethod
    def open(cls, source: Source) -> Self:
        entries: dict[str, Entry] = {}
        shards = source.shards()
        for file in shards:
            for name, entry in read_header(source.folder / file).items():
                if name in entries:
                    raise SmoothError(f"{name} is in both {entries[name].file} and {file}.")
                entries[name] = entry
        if shards != [SINGLE]:
            for name, file in source.weight_map().items():
                if name not in entries or entries[name].file != file:
                    raise SmoothError(
                        f"{source.folder / INDEX} puts {name} in {file}, which lacks it."
                    )
        return cls(source.folder, entries, source.stamp or (source.repo and source.folder.name))

    @classmethod
    def of_files(cls, folder: Path, files: Iterable[str]) -> Self:
        """Files that a run has written, and that no index lists yet."""
        return cls(folder, {n: e for file in files for n, e in read_header(folder / file).items()})

    @classmethod
    def on_hub(cls, source: Source) -> Self:
        """The entries of a model that is not downloaded. Its tensors cannot be read."""
        entries = {}
        for file, tensors in source.remote_headers().items():
            for name, info in tensors.items():
                start, end = info.data_offsets
                entries[name] = Entry(file, start, end - start, info.dtype, tuple(info.shape))
        return cls(source.folder, entries, source.folder.name)

    def unstack(self, stacked: Collection[str]) -> Self:
        """The same files, with an entry for each expert in place of the `stacked` tensors."""
        if not stacked:
            return self
        return replace(self, entries=unstack(self.entries, stacked, lambda entry: entry.parts()))

    def only(self, names: Iterable[str]) -> Self:
        """The same files, with entries for these tensors alone."""
        return replace(self, entries={name: self.entries[name] for name in names})

    @property
    def files(self) -> list[str]:
        return sorted({entry.file for entry in self.entries.values()})

    def size(self, names: Iterable[str] | None = None) -> int:
        return sum(self.entries[name].size for name in (self.entries if names is None else names))

    def stored_size(self) -> int:
        """The bytes of all the tensors as the files hold them."""
        return self.size()

    def read_bytes(self, name: str, offset: int = 0, limit: int | None = None) -> torch.Tensor:
        entry = self.entries[name]
        data = torch.empty(min(entry.size - offset, limit or entry.size), dtype=torch.uint8)
        with (self.folder / entry.file).open("rb") as file:
            file.seek(entry.start + offset)
            if file.readinto(data.numpy().data) != len(data):
                raise SmoothError(f"{self.folder / entry.file} ends in the middle of {name}.")
        return data

    def blocks(self, name: str) -> Iterator[torch.Tensor]:
        """A tensor's bytes, a few megabytes at a time."""
        for offset in range(0, self.entries[name].size, _BLOCK_BYTES):
            yield self.read_bytes(name, offset, _BLOCK_BYTES)

    def read(self, name: str) -> torch.Tensor:
        """A tensor as it is stored."""
        entry = self.entries[name]
        return self.read_bytes(name).view(DTYPES[entry.dtype]).view(entry.shape)

    def holds(self, name: str, values: torch.Tensor, first_row: int | None = None) -> bool:
        """Whether a stored tensor, or a run of its rows, has exactly the bytes of `values`."""
        if first_row is None:
            return _same_bytes(self.read_bytes(name), values)
        offset = first_row * values.nbytes // len(values)
        return _same_bytes(self.read_bytes(name, offset, values.nbytes), values)

    def is_copy(self, name: str, source: "Shards") -> bool:
        """Whether a stored tensor has exactly the bytes that it has in `source`."""
        pairs = zip(self.blocks(name), source.blocks(name), strict=True)
        return all(_same_bytes(*pair) for pair in pairs)

    def pieces(self) -> dict[str, list[str]]:
        """Runs of neighbouring tensors, each within one file. The model alone decides them."""
        limit = min(max(self.size() // _PIECES, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
        runs: list[list[str]] = []
        file, size = None, 0
        for name, entry in self.entries.items():
            if entry.file != file or size >= limit or len(runs[-1]) == _MAX_PIECE_TENSORS:
                runs.append([])
                file, size = entry.file, 0
            runs[-1].append(name)
            size += entry.size
        return {f"{self.file_of(run[0])}, piece {number}": run for number, run in enumerate(runs)}

    def file_of(self, name: str) -> str:
        return self.entries[name].file

    def stamp(self) -> str:
        """The revision, or else a digest that changes whenever a file is written to."""
        if self.revision:
            return self.revision
        stats = [(file, (self.folder / file).stat()) for file in self.files]
        config = (self.folder / "config.json").read_bytes().hex()
        headers = [(name, e.start, e.dtype, e.shape) for name, e in self.entries.items()]
        return digest([config, headers, [(file, s.st_size, s.st_mtime_ns) for file, s in stats]])

    def sample_digest(self) -> str:
        """A digest of a very little of the weights. Every manifest of statistics has it."""
        names = sorted(self.entries)
        sample = hashlib.sha256()
        for name in names[:: len(names) // 256 + 1]:
            sample.update(self.read_bytes(name, limit=1024).numpy().tobytes())
        return sample.hexdigest()[:16]

    def content_digest(self) -> str:
        """A digest of both ends of each tensor, up to 64 MB in all. It survives copying the files.

        Of very many tensors it takes a pseudo-random few thousand, since each costs two seeks.
        """
        names = sorted(self.entries, key=lambda name: (zlib.crc32(name.encode()), name))
        names, sample = names[:_SAMPLED_TENSORS], hashlib.sha256()
        length = _SAMPLED_BYTES // (2 * len(names))
        for name in names:
            last = max(self.entries[name].size - length, 0)
            for offset in sorted({0, last}):
                sample.update(self.read_bytes(name, offset, length).numpy().data)
        return sample.hexdigest()[:16]


def _same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    one, other = (x.reshape(-1).view(torch.uint8) for x in (one, other))
    word = torch.int64 if len(one) % 8 == 0 == len(other) % 8 else torch.uint8  # far faster
    return torch.equal(one.view(word), other.view(word))


def refuse_absent(path: Path) -> None:
    if not path.is_file():
        raise SmoothError(f"{path} is missing. {CONVERT}")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise SmoothError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")


def read_header(path: Path) -> dict[str, Entry]:
    refuse_absent(path)
    with path.open("rb") as file:
        try:
            with safe_open(path, "numpy"):  # validates the header against the file's length
                pass
        except SafetensorError as error:
            raise SmoothError(
                f"{path} is truncated or damaged ({error}). Download it again."
            ) from None
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    entries = {}
    for name, info in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, end = info["data_offsets"]
        entries[name] = Entry(
            path.name, 8 + length + start, end - start, info["dtype"], tuple(info["shape"])
        )
    return entries
