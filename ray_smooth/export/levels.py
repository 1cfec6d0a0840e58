"""The round stage's result on disk: each module's tensors, as the export will hold them."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ray_smooth.errors import SmoothError
from ray_smooth.export.formats import Stored
from ray_smooth.utils.records import DATA_VERSION, atomic, read_record

RECORD, SUMS = "levels.json", "row_sums"
FILES = (RECORD, "*.safetensors")
RECORD_KEYS = {"inputs": dict, "files": dict, "modules": dict}

_OPEN_FILES = 4  # neighbouring tensors of a shard lie in only a few


def row_sums(w_OC: Tensor) -> Tensor:
    """Σ_j w_j sin(j²) for each row, which changes if any value does, or if two change places."""
    columns_C = torch.arange(1, w_OC.shape[1] + 1, dtype=torch.float64, device=w_OC.device)
    return (w_OC * columns_C.square().sin().float()).sum(1)


def save_levels(path: Path, modules: Mapping[str, Stored]) -> None:
    tensors = {f"{module}.{key}": x for module, own in modules.items() for key, x in own.items()}
    with atomic(path) as temporary:
        temporary.write_bytes(save(tensors, {"format_version": str(DATA_VERSION)}))


class LevelReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._opened = lru_cache(_OPEN_FILES)(self._open)

    @cached_property
    def _files(self) -> dict[str, str]:
        modules = read_record(self._folder / RECORD, RECORD_KEYS)["modules"]
        return {module: file for file, some in modules.items() for module in some}

    def __contains__(self, module: object) -> bool:
        return module in self._files

    def read(self, module: str) -> tuple[dict[str, Tensor], Tensor]:
        """A module's tensors, and the `row_sums` of its values from before they were packed."""
        file, keys = self._opened(self._files[module])
        stored = {key: file.get_tensor(f"{module}.{key}") for key in keys[module]}
        sums_O = stored.pop(SUMS)
        return stored, sums_O

    def _open(self, name: str) -> tuple[Any, dict[str, list[str]]]:
        """A file and each module's keys in it. Its header may list thousands of tensors."""
        path, keys = self._folder / name, defaultdict(list)
        try:
            file = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise SmoothError(f"{path} is missing or damaged ({error}). Run again.") from None
        for tensor in file.offset_keys():
            module, _, key = tensor.rpartition(".")
            keys[module].append(key)
        return file, keys
