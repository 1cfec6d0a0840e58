"""Sampled rows on disk: a file for each sampled chunk and rank or layer, read by tap."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from ray_smooth.checkpoint.weights import all_finite
from ray_smooth.errors import SmoothError
from ray_smooth.plan.site import Layer, Tap
from ray_smooth.utils.records import atomic
from ray_smooth.utils.upgrade import DATA_METADATA


@dataclass(frozen=True)
class Sample:
    """Rows in random order, so that any leading part is a fair sample too."""

    first_RC: Tensor  # of sequences' first tokens
    later_RC: Tensor

    @staticmethod
    def empty(width: int) -> "Sample":
        return Sample(*torch.empty(2, 0, width, dtype=torch.float32))


@dataclass(frozen=True)
class ExpertRows(Sample):
    """The rows of a layer's experts, one expert after the other."""

    counts_KE: Tensor  # of first and of later rows

    def of(self, expert: int) -> Sample:
        first, later = self._parts
        return Sample(first[expert], later[expert])

    @cached_property
    def _parts(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        first, later = self.counts_KE.tolist()
        return self.first_RC.split(first), self.later_RC.split(later)


def rows_file(chunk: int, part: int | Layer) -> str:
    """The file of one rank's or one layer's rows, within the statistics' folder."""
    name = f"{part.stack}.{part.index}" if isinstance(part, Layer) else f"rank-{part:02}"
    return f"rows/chunk-{chunk:05}-{name}.safetensors"


def save_rows(path: Path, samples: Mapping[str, Sample]) -> None:
    tensors: dict[str, Tensor] = {}
    for name, sample in samples.items():
        tensors |= {f"{name}/first": sample.first_RC, f"{name}/later": sample.later_RC}
        if isinstance(sample, ExpertRows):
            tensors[f"{name}/counts"] = sample.counts_KE
    save_tensors(path, tensors)


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    with atomic(path) as temporary:
        _save(tensors, temporary)


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, DATA_METADATA)  # which copies nothing
    except SafetensorError:
        path.write_bytes(save(tensors, DATA_METADATA))  # its OSError says if the disk is full
    with suppress(OSError):  # some mounts have no modes
        path.chmod(mode)  # safetensors makes its files private


class RowReader:
    """Joins the ranks' shards and the chunks. It keeps files open, so make one for each task."""

    def __init__(
        self,
        folder: Path,
        chunks: Sequence[int],
        ranks: int,
        experts: bool = True,
        by_layer: bool = False,
    ) -> None:
        self._folder, self._chunks, self._ranks, self._experts = folder, chunks, ranks, experts
        self._by_layer, self._files = by_layer, MappedFiles()

    def read(self, tap: Tap, limit: int) -> Sample:
        """Up to `limit` later rows, taken from the chunks in turn, and all the first rows."""
        if not self._chunks or (tap.expert is not None and not self._experts):
            return Sample.empty(tap.width)
        share = -(-limit // len(self._chunks))
        parts = [self._sample(tap, chunk, share) for chunk in self._chunks]
        later = [part.later_RC for part in parts]
        turn = np.concatenate([np.arange(len(rows)) for rows in later]).argsort(kind="stable")
        first = torch.cat([part.first_RC for part in parts])
        return Sample(first, torch.cat(later)[turn[:limit]])

    def _sample(self, tap: Tap, chunk: int, limit: int) -> Sample:
        name, own = tap.name, [slice(None), slice(limit)]
        ranks = range(0, self._ranks, tap.replication(self._ranks))
        paths = [self._folder / rows_file(chunk, tap.layer if self._by_layer else r) for r in ranks]
        if tap.layer.experts and tap.expert is not None:
            name = tap.layer.experts.name
            counts_KE = self._files.finite(paths[0], f"{name}/counts")[:, : tap.expert + 1]
            own = [slice(sum(counts[:-1]), sum(counts)) for counts in counts_KE.tolist()]
        first = [self._files.finite(path, f"{name}/first", own[0]) for path in paths]
        later = [self._files.finite(path, f"{name}/later", own[1]) for path in paths]
        return Sample(torch.cat(first, -1), torch.cat(later, -1))


class MappedFiles:
    """Files of the statistics, of which only the parts in use are read."""

    def __init__(self) -> None:
        self._files: dict[Path, Any] = {}
        # A layer's experts share their tensors, and safetensors 0.8 leaks a little at each fetch.
        self._tensors: dict[tuple[Path, str], Tensor] = {}

    def has(self, path: Path, name: str) -> bool:
        with self._opened(path) as file:
            return name in file.keys()  # noqa: SIM118

    def finite(self, path: Path, name: str, rows: slice = slice(None)) -> Tensor:
        if (path, name) not in self._tensors:
            with self._opened(path) as file:
                self._tensors[path, name] = file.get_tensor(name)
        if not all_finite(found := self._tensors[path, name][rows]):
            tap = name.rpartition("/")[0]
            raise SmoothError(f"{path} is damaged: {tap} is not finite. Calibrate again.")
        return found

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        try:
            if path not in self._files:
                self._files[path] = safe_open(path, "pt")
            yield self._files[path]
        except (OSError, SafetensorError) as error:
            raise SmoothError(f"{path} is missing or damaged ({error}). Calibrate again.") from None
