"""The round stage's result on disk: each module's tensors, as the export will hold them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save
from torch import Tensor

from ray_smooth.checkpoint.shards import Shards
from ray_smooth.errors import SmoothError
from ray_smooth.numbers.packing import Stored
from ray_smooth.utils.files import describe
from ray_smooth.utils.grouping import lists_by_key
from ray_smooth.utils.records import Listing, StageRecord, bytes_digest, load_record, write_bytes
from ray_smooth.utils.upgrade import DATA_METADATA

RECORD, SUMS = "levels.json", "row_sums"
FILES = (RECORD, "*.safetensors")

_OPEN_FILES = 4  # neighbouring tensors of a shard lie in only a few


class LevelsRecord(StageRecord):
    files: Listing
    modules: dict[str, list[str]]  # by file


def row_sums(w_OC: Tensor) -> Tensor:
    """Σ_j w_j sin(j²) for each row, which changes if any value does, or if two change places."""
    columns_C = torch.arange(1, w_OC.shape[1] + 1, dtype=torch.float64, device=w_OC.device)
    return (w_OC * columns_C.square().sin().float()).sum(1)


def save_levels(path: Path, modules: Mapping[str, Stored]) -> dict[str, Any]:
    """Returns the file's entry for the record."""
    tensors = {f"{module}.{key}": x for module, own in modules.items() for key, x in own.items()}
    write_bytes(path, data := save(tensors, DATA_METADATA))
    return describe(path, bytes_digest(data))


@dataclass(frozen=True)
class LevelReader:
    files: Mapping[str, Path]  # by module
    beside: Shards | None = None  # the levels go to its device, from what it holds

    @classmethod
    def open(cls, folder: Path) -> Self:
        found: dict[str, Path] = {}
        for file, modules in load_record(folder / RECORD, LevelsRecord).modules.items():
            found |= dict.fromkeys(modules, folder / file)
        return cls(found)

    def only(self, modules: Iterable[str]) -> Self:
        return replace(self, files={name: self.files[name] for name in modules if name in self})

    def shards(self) -> list[Shards]:
        """The files that it reads."""
        return [_open(path)[0] for path in dict.fromkeys(self.files.values())]

    def __contains__(self, module: object) -> bool:
        return module in self.files

    def read(self, module: str) -> tuple[dict[str, Tensor], Tensor]:
        """A module's tensors, and the `row_sums` of its values from before they were packed."""
        file, keys = self._opened(self.files[module])
        file = file.on(self.beside.device, self.beside.held) if self.beside else file
        stored = {key: file.read(f"{module}.{key}") for key in keys[module]}
        sums_O = stored.pop(SUMS)
        return stored, sums_O

    @cached_property
    def _opened(self) -> Callable[[Path], tuple[Shards, dict[str, list[str]]]]:
        return lru_cache(_OPEN_FILES)(_open)


def _open(path: Path) -> tuple[Shards, dict[str, list[str]]]:
    """A file and each module's keys in it. Its header may list thousands of tensors."""
    try:
        file = Shards.of_files(path.parent, [path.name])
    except SmoothError:
        raise SmoothError(f"{path} is missing or damaged. Run again.") from None
    names = (tensor.rpartition(".") for tensor in file.entries)
    return file, lists_by_key((module, key) for module, _, key in names)
