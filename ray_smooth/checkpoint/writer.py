"""Writes the smoothed shards. They keep the input's headers, so writers can share a file."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import require_finite
from ray_smooth.checkpoint.reader import FLOATS, Checkpoint

_BLOCK_BYTES = 1 << 22  # an untouched tensor is copied in blocks, whatever its size
_SYNC_BYTES = 1 << 24
_PIECES = 64  # between these sizes:
_MIN_PIECE_BYTES, _MAX_PIECE_BYTES = 1 << 25, 1 << 31


def pieces(checkpoint: Checkpoint) -> list[list[str]]:
    """Runs of neighbouring tensors, each within one file. The model alone decides them."""
    limit = min(max(checkpoint.size() // _PIECES, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
    runs: list[list[str]] = []
    file, size = None, 0
    for name, entry in checkpoint.entries.items():
        if entry.file != file or size >= limit:
            runs.append([])
            file, size = entry.file, 0
        runs[-1].append(name)
        size += entry.size
    return runs


def create_shards(checkpoint: Checkpoint, folder: Path) -> None:
    """Empty shards with the input's headers and lengths."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in checkpoint.files:
        with (checkpoint.folder / file).open("rb") as source, (folder / file).open("wb") as target:
            length = source.read(8)
            target.write(length + source.read(int.from_bytes(length, "little")))
            target.truncate(os.fstat(source.fileno()).st_size)


class Shard:
    """A thread keeps the disk writing while the next blocks are folded."""

    def __init__(self, target: Checkpoint, file: BinaryIO, thread: Executor) -> None:
        self._target, self._file, self._thread = target, file, thread
        self._syncing: Future[None] | None = None
        self._unsynced = 0

    def put(self, name: str, values: Tensor, offset: int = 0) -> None:
        self._file.seek(self._target.entries[name].start + offset)
        self._unsynced += self._file.write(
            values.contiguous().view(-1).view(torch.uint8).numpy().data
        )
        if self._unsynced >= _SYNC_BYTES and (not self._syncing or self._syncing.done()):
            self.wait()
            self._syncing, self._unsynced = self._thread.submit(os.fdatasync, self._file), 0

    def wait(self) -> None:
        """Raises the thread's error, since Linux reports a failed write only once."""
        if self._syncing:
            self._syncing.result()


@contextmanager
def writing(target: Checkpoint, file: str) -> Iterator[Shard]:
    """What is put in the shard is on the disk once the block ends."""
    with (target.folder / file).open("r+b") as opened, ThreadPoolExecutor(1) as thread:
        # An NFS client widens a write to whole pages, over a neighbour's bytes from another node,
        # unless a part of the file is locked.
        with suppress(OSError):
            fcntl.lockf(opened, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)
        shard = Shard(target, opened, thread)
        yield shard
        shard.wait()
        opened.flush()
        os.fsync(opened.fileno())


def blocks(checkpoint: Checkpoint, name: str) -> Iterator[Tensor]:
    for offset in range(0, checkpoint.entries[name].size, _BLOCK_BYTES):
        yield checkpoint.read_bytes(name, offset, _BLOCK_BYTES)


def checked_blocks(checkpoint: Checkpoint, name: str) -> Iterator[Tensor]:
    """A tensor's bytes, refusing values that are not finite."""
    dtype = FLOATS.get(checkpoint.entries[name].dtype)
    for block in blocks(checkpoint, name):
        # Older checkpoints store the attention mask's fill value, which may be minus infinity.
        if dtype and not name.endswith(".masked_bias"):
            require_finite(name, block.view(dtype))
        yield block


def check_weights(checkpoint: Checkpoint) -> None:
    """Read every tensor, to name one that is not finite."""
    for name in checkpoint.entries:
        for _ in checked_blocks(checkpoint, name):
            pass


def copy_files(source: Path, target: Path, names: Sequence[str]) -> None:
    # config.json goes last: without it, no tool takes the folder for a model.
    for name in sorted(names, key=lambda name: name == "config.json"):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)
