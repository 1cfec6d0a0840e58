"""Quantizes a model's tensors from their float32 folds, for the export and for evaluation alike."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.reader import Checkpoint
from ray_smooth.export.selection import Selection
from ray_smooth.plan.site import Projection, Tap
from ray_smooth.scales.channels import ungrouped
from ray_smooth.scales.quantizers import KV_CACHE, fake_quantize, quantize, step_for
from ray_smooth.stats.store import read_column

Described = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's dtype and shape

_STORED = {"int8": ("I8", torch.int8), "fp8": ("F8_E4M3", torch.float8_e4m3fn)}


def static_ranges(selection: Selection, stats: Path, folds: Folds) -> dict[str, float]:
    """Each static tap's largest value after the folds. A layer's experts share the largest."""
    if not selection.static_taps:
        return {}
    absmax = read_column(stats, "absmax")
    ranges = {
        tap: float(folds.shrink(tap, torch.from_numpy(absmax[tap])).max())
        for tap in selection.static_taps
    }
    banks: dict[str, list[str]] = {}
    for projection in selection.projections:
        bank = projection.layer.bank
        if bank and projection.tap in ranges and projection.tap.startswith(f"{bank.name}."):
            banks.setdefault(bank.name, []).append(projection.tap)
    for taps in banks.values():
        ranges |= dict.fromkeys(taps, max(ranges[tap] for tap in taps))
    return ranges


class Quantized:
    """What becomes of each tensor of `source`."""

    def __init__(
        self, source: Checkpoint, selection: Selection, folds: Folds, ranges: Mapping[str, float]
    ) -> None:
        self._source, self._scheme = source, selection.scheme
        self._folds, self._ranges = folds, ranges
        self._projections: dict[str, list[Projection]] = {}
        self._fused: dict[str, list[str]] = {}
        for projection in selection.projections:
            self._projections.setdefault(projection.tensor, []).append(projection)
            self._fused.setdefault(projection.fused, []).append(projection.tensor)
        self._caches: dict[str, list[Tap]] = {}
        for tap in selection.caches:
            self._caches.setdefault(f"{tap.readers[1]}.weight", []).append(tap)
        self._tops: dict[str, float] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._projections

    def describe(self, name: str) -> Described:
        entry, weights = self._source.entries[name], self._scheme.weights
        found: Described = {
            f"{tap.name}_scale": ("F32", (1,)) for tap in self._caches.get(name, ())
        }
        if name not in self:
            return {name: (entry.dtype, entry.shape)} | found
        for projection in self._projections[name]:
            rows = projection.rows.size if projection.rows else entry.shape[0]
            columns = entry.shape[1]
            steps = -(-rows // (weights.rows or rows)), -(-columns // (weights.columns or columns))
            found[f"{projection.module}.weight"] = _STORED[weights.type][0], (rows, columns)
            found[f"{projection.module}.weight_scale"] = "F32", steps if weights.rows else (1,)
            if self._scheme.static:
                found[f"{projection.module}.input_scale"] = "F32", (1,)
        return found

    def cache_scales(self, name: str) -> dict[str, Tensor]:
        return {
            f"{tap.name}_scale": step_for(torch.tensor([self._ranges[tap.name]]), KV_CACHE)
            for tap in self._caches.get(name, ())
        }

    def stored(self, name: str, folded: Tensor) -> dict[str, Tensor]:
        """The tensors that take the place of a quantized one."""
        found, weights = {}, self._scheme.weights
        for projection in self._projections[name]:
            w_OC, module = _own_rows(projection, folded), projection.module
            levels_OGc, step_OG = quantize(w_OC, weights, self._top(projection, folded))
            levels_OC = ungrouped(levels_OGc, w_OC.shape[1])
            found[f"{module}.weight"] = levels_OC.to(_STORED[weights.type][1])
            found[f"{module}.weight_scale"] = (
                step_OG[:: weights.rows or 1].float().clone(memory_format=torch.contiguous_format)
            )
            if self._scheme.static:
                top = torch.tensor([self._ranges[projection.tap]])
                found[f"{module}.input_scale"] = step_for(top, self._scheme.activations)
        return found

    def restored(self, name: str, device: torch.device) -> Tensor:
        """The values that a server computes with."""
        original = self._source.read(name).to(device)
        folded = self._folds.apply(name, original)
        if name not in self:
            return folded.to(original.dtype)
        parts = []
        for projection in self._projections[name]:
            w_OC = _own_rows(projection, folded.T if projection.transposed else folded)
            w_OC = fake_quantize(w_OC, self._scheme.weights, self._top(projection, folded))
            parts.append(w_OC.T if projection.transposed else w_OC)
        return torch.cat(parts)

    def _top(self, projection: Projection, folded: Tensor) -> Tensor | None:
        """Per tensor, fused matrices share a range. vLLM would otherwise round them again."""
        if self._scheme.weights.rows is not None:
            return None
        for name in self._fused[projection.fused]:
            if name not in self._tops:
                own = name == projection.tensor
                values = folded if own else self._folds.apply(name, self._source.read(name))
                self._tops[name] = float(torch.stack(values.aminmax()).abs().max())
        return folded.new_tensor(max(self._tops[name] for name in self._fused[projection.fused]))


def _own_rows(projection: Projection, w_OC: Tensor) -> Tensor:
    return w_OC[projection.rows.start : projection.rows.end] if projection.rows else w_OC
