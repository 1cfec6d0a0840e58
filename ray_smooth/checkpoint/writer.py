"""Writes safetensors shards. Each is made at its full length first, so writers can share a file."""

import fcntl
import json
import math
import os
import shutil
import zlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ray_smooth.checkpoint.shards import DTYPES, Shards
from ray_smooth.checkpoint.small_files import cleaned
from ray_smooth.checkpoint.source import INDEX, SINGLE
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.numbers.packing import TensorSpec
from ray_smooth.plan.stacked import restack, whole_name

Checksums = dict[str, int]  # the CRC-32 of each tensor's bytes

_SYNC_BYTES = 1 << 24
_STORED_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Changes:
    """How a new checkpoint's tensors differ from its source's."""

    dropped: Container[str]
    added: Callable[[str], Mapping[str, TensorSpec]]  # beside a source tensor, or in its place


@dataclass(frozen=True)
class _Slot:
    dtype: str
    shape: tuple[int, ...]
    value_bytes: int


SAME_TENSORS = Changes(dropped=(), added=lambda _: {})  # for a decoded source, in new headers


def create_shards(source: Shards, folder: Path, changes: Changes | None = None) -> None:
    """Make an empty shard for each of the source's. Without changes, it keeps the same header."""
    folder.mkdir(parents=True, exist_ok=True)
    headers = _new_headers(source, changes) if changes else _same_headers(source)
    for file, header, length in headers:
        with (folder / file).open("wb") as shard:
            shard.write(len(header).to_bytes(8, "little") + header)
            shard.truncate(8 + len(header) + length)


def _same_headers(source: Shards) -> Iterator[tuple[str, bytes, int]]:
    for file in source.files:
        with (source.folder / file).open("rb") as shard:
            header = shard.read(int.from_bytes(shard.read(8), "little"))
            yield file, _without_remarks(header), os.fstat(shard.fileno()).st_size - shard.tell()


def _without_remarks(header: bytes) -> bytes:
    """The header at the same length, without the paths and the like that a trainer noted in it."""
    content = json.loads(header)
    metadata = content.get("__metadata__") or {}
    if metadata.keys() <= {"format"}:
        return header
    content["__metadata__"] = {key: metadata[key] for key in metadata.keys() & {"format"}}
    text = json.dumps(content, separators=(",", ":"), ensure_ascii=False)
    return text.encode().ljust(len(header))


def _new_headers(source: Shards, changes: Changes) -> Iterator[tuple[str, bytes, int]]:
    slots: dict[str, dict[str, _Slot]] = {file: {} for file in source.files}
    widths = {name: dtype.itemsize for dtype, name in _STORED_NAMES.items()}
    for name, entry in source.entries.items():
        if name not in changes.dropped:
            width = widths.setdefault(entry.dtype, entry.size // max(math.prod(entry.shape), 1))
            slots[entry.file][name] = _Slot(entry.dtype, entry.shape, width)
        for added, spec in changes.added(name).items():
            slot = _Slot(_STORED_NAMES[spec.dtype], spec.shape, spec.dtype.itemsize)
            slots[entry.file][added] = slot
    for file, parts in slots.items():
        whole = restack(parts, lambda some: replace(some[0], shape=(len(some), *some[0].shape)))
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        # The widest types go first, so that every tensor is aligned.
        for name, slot in sorted(whole.items(), key=lambda item: -item[1].value_bytes):
            start, end = end, end + math.prod(slot.shape) * slot.value_bytes
            header[name] = {"dtype": slot.dtype, "shape": slot.shape, "data_offsets": [start, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        yield file, text + b" " * (-len(text) % 8), end


class ShardWriter:
    """Puts tensors into their shards. A thread keeps the disk writing while more are computed."""

    def __init__(self, target: Shards, files: ExitStack, thread: Executor) -> None:
        self._target, self._stack, self._thread = target, files, thread
        self._files: dict[str, BinaryIO] = {}
        self._syncing: Future[None] | None = None
        self._unsynced = 0
        self.checksums: Checksums = {}  # of what it was given

    def put(self, name: str, values: Tensor, first_row: int = 0) -> None:
        """Write a whole tensor, or its next run of rows."""
        self.put_bytes(name, values, first_row * values.nbytes // len(values) if first_row else 0)

    def put_bytes(self, name: str, values: Tensor, offset: int) -> None:
        entry, data = self._target.entries[name], _bytes_of(values)
        self.checksums[name] = zlib.crc32(data, self.checksums.get(name, 0))
        file = self._opened(entry.file)
        file.seek(entry.start + offset)
        self._unsynced += file.write(data)
        if self._unsynced >= _SYNC_BYTES and (not self._syncing or self._syncing.done()):
            self._wait()
            self._syncing, self._unsynced = self._thread.submit(os.fdatasync, file), 0

    def sync(self) -> None:
        self._wait()
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())

    def _wait(self) -> None:
        """Wait for the thread, and raise its error. Linux reports a failed write only once."""
        if self._syncing:
            self._syncing.result()

    def _opened(self, name: str) -> BinaryIO:
        if name not in self._files:
            self._files[name] = self._stack.enter_context((self._target.folder / name).open("r+b"))
            # An NFS client widens a write to whole pages, over a neighbour's bytes from another
            # node, unless a part of the file is locked.
            with suppress(OSError):
                fcntl.lockf(self._files[name], fcntl.LOCK_SH | fcntl.LOCK_NB, 1)
        return self._files[name]


@contextmanager
def writing(target: Shards) -> Iterator[ShardWriter]:
    """What is put in the shards is on the disk once the block ends."""
    with ExitStack() as files, ThreadPoolExecutor(1) as thread:
        writer = ShardWriter(target, files, thread)
        yield writer
        writer.sync()


def checksum(values: Tensor, before: int = 0) -> int:
    """`before` is that of the tensor's earlier rows."""
    return zlib.crc32(_bytes_of(values), before)


def _bytes_of(values: Tensor) -> memoryview:
    return values.contiguous().view(-1).view(torch.uint8).cpu().numpy().data


def copy_tensor(source: Weights, name: str, writers: Sequence[ShardWriter]) -> None:
    """Copy a tensor in blocks, whatever its size, and read it only once."""
    offset = 0
    for block in source.checked_bytes(name):
        for writer in writers:
            writer.put_bytes(name, block, offset)
        offset += len(block)


def write_index(shards: Shards, folder: Path) -> None:
    """Write the file that says which shard holds each tensor, if loaders need one."""
    if shards.files != [SINGLE]:
        files = {whole_name(name)[0]: entry.file for name, entry in shards.entries.items()}
        index = {"metadata": {"total_size": shards.size()}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def copy_files(source: Path, target: Path, names: Sequence[str]) -> None:
    # config.json goes last: without it, no tool takes the folder for a model.
    for name in sorted(names, key=lambda name: name == "config.json"):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if clean := cleaned(source / name):
            (target / name).write_bytes(clean)
        else:
            shutil.copyfile(source / name, target / name)
