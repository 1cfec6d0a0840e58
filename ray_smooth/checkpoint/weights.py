"""A checkpoint as values. Every stage reads the model through `Weights`."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from ray_smooth.checkpoint.decoded import DecodedShards, decoded
from ray_smooth.checkpoint.shards import FLOATS, Held, Shards
from ray_smooth.checkpoint.source import Source
from ray_smooth.errors import SmoothError
from ray_smooth.plan.names import may_be_infinite, numbered
from ray_smooth.utils.devices import kind_of
from ray_smooth.utils.grouping import lists_by_key

_BLOCK_VALUES = {"cpu": 1 << 18, "cuda": 1 << 26}  # they stay in a CPU's cache
_INTEGERS = {"I64": torch.int64, "I32": torch.int32}


@dataclass(frozen=True)
class Weights:
    """A model's tensors by name, each read when it is asked for."""

    shards: Shards
    trusted: bool = False  # whether the model's own code may run

    @classmethod
    def open(cls, source: Source, stacked: Collection[str] = ()) -> Self:
        """Each expert in the `stacked` tensors counts as a tensor of its own."""
        return cls(decoded(source, Shards.open(source)).unstack(stacked), source.trusted)

    @classmethod
    def headers(cls, source: Source) -> Self:
        """For names, shapes and dtypes alone. A hub model is not downloaded."""
        if source.repo and not source.has_weights():
            return cls(decoded(source, Shards.on_hub(source)))
        return cls.open(source)

    def only(self, names: Iterable[str]) -> Self:
        """These tensors alone, for a task. A large model's entries take hundreds of MB."""
        return replace(self, shards=self.shards.only(names))

    def on(self, device: torch.device, held: Held | None = None) -> Self:
        """The same tensors, which go to this device as they are stored, and are decoded there."""
        return replace(self, shards=self.shards.on(device, held))

    @property
    def device(self) -> torch.device:
        return self.shards.device

    @property
    def is_decoded(self) -> bool:
        """Whether the source is quantized."""
        return isinstance(self.shards, DecodedShards)

    @property
    def folder(self) -> Path:
        return self.shards.folder

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self.shards.entries.items()}

    @cached_property
    def dtypes(self) -> dict[str, torch.dtype]:
        """The dtype of each tensor that can be read. Integer buffers are only ever copied."""
        entries = self.shards.entries.items()
        return {name: FLOATS[entry.dtype] for name, entry in entries if entry.dtype in FLOATS}

    def layer(self, name: str) -> list[str]:
        """The names of a layer's float tensors."""
        return self._numbered.get(name, [])

    @cached_property
    def _numbered(self) -> dict[str, list[str]]:
        return lists_by_key((above, name) for name in self.dtypes for above in numbered(name))

    def read(self, name: str) -> Tensor:
        return self.shards.read_bytes(name).view(self._dtype(name)).view(self.shapes[name])

    def read_stored(self, name: str, keys: Collection[str] = ()) -> dict[str, Tensor]:
        """The levels and scales of a matrix of a quantized source, or only those in `keys`."""
        assert isinstance(self.shards, DecodedShards)
        return self.shards.read_stored(name, keys)

    def read_table(self, name: str) -> Tensor:
        """A tensor of whole numbers, in int64."""
        dtype = _INTEGERS[self.shards.entries[name].dtype]
        return self.shards.read_bytes(name).view(dtype).view(self.shapes[name]).long()

    def row_blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """A matrix in runs of rows, each with the number of its first row."""
        (rows, columns), dtype = self.shapes[name], self._dtype(name)
        count = max(_BLOCK_VALUES[kind_of(self.device)] // columns, 1)
        row_bytes = columns * dtype.itemsize
        for first in range(0, rows, count):
            stored = self.shards.read_bytes(name, first * row_bytes, count * row_bytes)
            yield first, stored.view(dtype).view(-1, columns)

    def checked_bytes(self, name: str) -> Iterator[Tensor]:
        """A tensor's bytes in blocks. Raises at a value that is not finite."""
        for block in self.shards.blocks(name):
            if name in self.dtypes and not may_be_infinite(name):
                require_finite(name, block.view(self.dtypes[name]))
            yield block

    def require_all_finite(self) -> None:
        """Read every tensor, to name one that is not finite."""
        for name in self.shapes:
            for _ in self.checked_bytes(name):
                pass

    def refuse_quantized(self) -> None:
        for name in self.shapes:
            if name.endswith((".weight", ".qweight", ".weight_packed")):
                self._dtype(name)

    def _dtype(self, name: str) -> torch.dtype:
        if name not in self.dtypes:
            raise SmoothError(
                f"{self.folder} is already quantized: {name} is stored as "
                f"{self.shards.entries[name].dtype}, and config.json does not say how to decode "
                "it. Smooth the original model."
            )
        return self.dtypes[name]


def require_finite(name: str, tensor: Tensor) -> None:
    if not all_finite(tensor):
        raise SmoothError(f"The tensor {name} holds a NaN or an infinity, so the model is damaged.")


def all_finite(tensor: Tensor) -> bool:
    # One pass and no temporary: a NaN or an infinity always reaches one of the extremes.
    return not tensor.numel() or all(map(math.isfinite, tensor.aminmax()))
