"""A checkpoint as bytes: its safetensors files, and where each tensor lies in them."""

import hashlib
import json
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open

from ray_smooth.checkpoint.source import CONVERT, INDEX, SINGLE, Source
from ray_smooth.errors import SmoothError
from ray_smooth.plan.stacked import unstack
from ray_smooth.utils.devices import CPU, kind_of
from ray_smooth.utils.pulse import step_done
from ray_smooth.utils.records import digest

FLOATS = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPES = FLOATS | {  # all that ray-smooth writes
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}

_BLOCK_BYTES = {"cpu": 1 << 22, "cuda": 1 << 28}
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


Held = Mapping[tuple[Path, Entry], torch.Tensor]  # bytes that have been read, by folder and entry


@dataclass(frozen=True)
class Shards:
    """The safetensors files in one folder. What is read from them goes to `device`."""

    folder: Path
    entries: dict[str, Entry]
    revision: str | None = None  # on the hub, or a `Source.stamp`
    device: torch.device = field(default=CPU, kw_only=True)
    held: Held = field(default_factory=dict, kw_only=True)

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

    def on(self, device: torch.device, held: Held | None = None) -> Self:
        """The same files, read to this device. What is `held` is not read from them again."""
        return replace(self, device=device, held=held or {})

    def stored_entries(self) -> Iterator[Entry]:
        """All that it takes from the files to read every tensor."""
        return iter(self.entries.values())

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
        if (whole := self.held.get((self.folder, entry))) is None:
            return read_entry(self.folder, entry, offset, limit).to(self.device)
        step_done()
        return whole[offset:][:limit].to(self.device, copy=True)

    def blocks(self, name: str) -> Iterator[torch.Tensor]:
        """A tensor's bytes, a few megabytes at a time."""
        size = _BLOCK_BYTES[kind_of(self.device)]
        for offset in range(0, self.entries[name].size, size):
            yield self.read_bytes(name, offset, size)

    def read(self, name: str) -> torch.Tensor:
        """A tensor as it is stored."""
        entry = self.entries[name]
        return self.read_bytes(name).view(DTYPES[entry.dtype]).view(entry.shape)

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


def read_entry(
    folder: Path, entry: Entry, offset: int = 0, limit: int | None = None
) -> torch.Tensor:
    """The one place where a tensor's bytes come from its file."""
    data = torch.empty(min(entry.size - offset, limit or entry.size), dtype=torch.uint8)
    with (folder / entry.file).open("rb") as file:
        file.seek(entry.start + offset)
        if file.readinto(data.numpy().data) != len(data):
            raise SmoothError(f"{folder / entry.file} ends in the middle of a tensor.")
    step_done()
    return data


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
