"""Writes the smoothed shards. They keep the input's headers, so writers can share a file."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Edit, fold, require_finite
from ray_smooth.checkpoint.reader import FLOATS, Checkpoint

_BLOCK_BYTES = 1 << 26  # an untouched tensor is copied in blocks, whatever its size
_MIN_PIECE_BYTES = 1 << 24
_MAX_PIECE_BYTES = 1 << 32


def pieces(checkpoint: Checkpoint, writers: int) -> list[list[str]]:
    """Runs of neighbouring tensors, each within one file, enough to keep the writers busy."""
    limit = min(max(checkpoint.size() // (4 * writers), _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
    runs: list[list[str]] = []
    file, size = None, 0
    for name, entry in checkpoint.entries.items():
        if entry.file != file or size >= limit:
            runs.append([])
            file, size = entry.file, 0
        runs[-1].append(name)
        size += entry.size
    return runs


def create_shards(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """Empty shards with the input's headers and lengths."""
    folder.mkdir(parents=True)
    for file in checkpoint.files:
        with (checkpoint.folder / file).open("rb") as source, (folder / file).open("wb") as target:
            length = source.read(8)
            target.write(length + source.read(int.from_bytes(length, "little")))
            target.truncate(os.fstat(source.fileno()).st_size)
    return replace(checkpoint, folder=folder)


def write_piece(
    source: Checkpoint,
    target: Checkpoint,
    names: Sequence[str],
    edits: Mapping[str, Sequence[Edit]],
    scales: Mapping[str, Tensor],
) -> None:
    with (target.folder / source.entries[names[0]].file).open("r+b") as file:
        for name in names:
            file.seek(source.entries[name].start)
            if name in edits:
                tensor = source.read(name)
                require_finite(name, tensor)
                rounded = fold(tensor, edits[name], scales).to(tensor.dtype)
                file.write(rounded.view(-1).view(torch.uint8).numpy().data)
            else:
                for block in checked_blocks(source, name):
                    file.write(block.numpy().data)
        file.flush()
        os.fsync(file.fileno())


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
