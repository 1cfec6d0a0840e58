"""Sampled rows on disk: one file for each sampled chunk and rank, read one tap at a time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ray_smooth.errors import SmoothError
from ray_smooth.plan.site import Tap
from ray_smooth.storage import FORMAT_VERSION, atomic


@dataclass(frozen=True)
class Sample:
    """Rows in random order, so that any leading part is a fair sample too."""

    first_RC: Tensor  # of sequences' first tokens
    later_RC: Tensor


def _path(folder: Path, chunk: int, rank: int) -> Path:
    return folder / "rows" / f"chunk-{chunk:05}-rank-{rank:02}.safetensors"


def save_rows(folder: Path, chunk: int, rank: int, samples: Mapping[str, Sample]) -> None:
    tensors: dict[str, Tensor] = {}
    for name, sample in samples.items():
        tensors |= {f"{name}/first": sample.first_RC, f"{name}/later": sample.later_RC}
    with atomic(_path(folder, chunk, rank)) as temporary:
        save_file(tensors, temporary, {"format_version": str(FORMAT_VERSION)})


class RowReader:
    """Joins the ranks' shards and the chunks. It keeps files open, so make one for each task."""

    def __init__(self, folder: Path, chunks: Sequence[int], ranks: int) -> None:
        self._folder, self._chunks, self._ranks = folder, chunks, ranks
        self._files: dict[Path, Any] = {}

    def read(self, tap: Tap, limit: int) -> Sample:
        """Up to `limit` later rows, taken from the chunks in turn, and all the first rows."""
        share = -(-limit // len(self._chunks))
        first = torch.cat([self._chunk(tap, chunk, "first", None) for chunk in self._chunks])
        later = [self._chunk(tap, chunk, "later", share) for chunk in self._chunks]
        turn = torch.cat([torch.arange(len(rows)) for rows in later]).argsort(stable=True)
        return Sample(first, torch.cat(later)[turn[:limit]])

    def _chunk(self, tap: Tap, chunk: int, kind: str, limit: int | None) -> Tensor:
        ranks = range(0, self._ranks, tap.replication(self._ranks))
        paths = (_path(self._folder, chunk, rank) for rank in ranks)
        return torch.cat(list(self._shards(paths, f"{tap.name}/{kind}", limit)), -1)

    def _shards(self, paths: Iterable[Path], name: str, limit: int | None) -> Iterable[Tensor]:
        for path in paths:
            try:
                if path not in self._files:
                    self._files[path] = safe_open(path, "pt")
                yield self._files[path].get_tensor(name)[:limit]
            except (OSError, SafetensorError) as error:
                raise SmoothError(
                    f"{path} is missing or damaged ({error}). Calibrate again."
                ) from None
