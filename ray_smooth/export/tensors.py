"""Quantizes a model's tensors from their float32 folds, for the export and for evaluation alike."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.checkpoint.writer import TensorSpec
from ray_smooth.errors import SmoothError
from ray_smooth.export.formats import StoredFormat
from ray_smooth.export.selection import Selection
from ray_smooth.plan.site import Projection, Tap
from ray_smooth.scales.quantizers import KV_CACHE, step_for
from ray_smooth.stats.store import read_column

_ONE_SCALE = TensorSpec(torch.float32, (1,))


def static_ranges(selection: Selection, stats: Path, folds: Folds) -> dict[str, float]:
    """Each static tap's largest value after the folds. A layer's experts share the largest."""
    if not selection.static_taps:
        return {}
    absmax = read_column(stats, "absmax")
    ranges = {
        tap: float(folds.shrink(tap, torch.from_numpy(absmax[tap])).max())
        for tap in selection.static_taps
    }
    for taps in selection.shared_ranges:
        ranges |= dict.fromkeys(taps, max(ranges[tap] for tap in taps))
    if silent := [tap for tap, largest in ranges.items() if not largest > 0]:
        raise SmoothError(
            f"The activation {silent[0]} was zero for every calibration token, so it gives no "
            "static scale. Calibrate on other text, name its module in quant.ignore, or choose a "
            "dynamic scheme."
        )
    return ranges


class QuantizedModel:
    """What an export makes of each tensor of `weights`."""

    def __init__(
        self, weights: Weights, selection: Selection, folds: Folds, ranges: Mapping[str, float]
    ) -> None:
        self._weights, self._scheme = weights, selection.scheme
        self._format = StoredFormat(selection.scheme.weights)
        self._folds, self._ranges = folds, ranges
        self._projections: dict[str, list[Projection]] = {}
        self._fused: dict[str, list[str]] = {}
        for projection in selection.projections:
            self._projections.setdefault(projection.tensor, []).append(projection)
            self._fused.setdefault(projection.fused, []).append(projection.tensor)
        self._caches: dict[str | None, list[Tap]] = {}
        for tap in selection.caches:
            self._caches.setdefault(tap.projected_by, []).append(tap)
        self._absmax: dict[str, float] = {}

    def __contains__(self, name: object) -> bool:
        """Whether the tensor is quantized."""
        return name in self._projections

    def describe(self, name: str) -> dict[str, TensorSpec]:
        """The tensors that `cache_scales` and `encode` give for a tensor of the source."""
        found = {f"{tap.name}_scale": _ONE_SCALE for tap in self._caches.get(name, ())}
        for projection in self._projections.get(name, ()):
            rows, columns = self._weights.shapes[name]
            own = self._format.describe(projection.rows.size if projection.rows else rows, columns)
            if self._scheme.static:
                own["input_scale"] = _ONE_SCALE
            found |= {f"{projection.module}.{key}": spec for key, spec in own.items()}
        return found

    def cache_scales(self, name: str) -> dict[str, Tensor]:
        """The KV cache's scales for the q, k or v that this tensor projects."""
        return {
            f"{tap.name}_scale": step_for(torch.tensor([self._ranges[tap.name]]), KV_CACHE)
            for tap in self._caches.get(name, ())
        }

    def encode(self, name: str, folded: Tensor) -> dict[str, Tensor]:
        """The tensors that take the place of a quantized one."""
        found: dict[str, Tensor] = {}
        for projection in self._projections[name]:
            own = self._encode(projection, folded)
            if self._scheme.static:
                absmax = torch.tensor([self._ranges[projection.tap]])
                own["input_scale"] = step_for(absmax, self._scheme.activations)
            found |= {f"{projection.module}.{key}": values for key, values in own.items()}
        return found

    def served(self, name: str, original: Tensor) -> Tensor:
        """The values that a server computes with in place of `original`."""
        folded = self._folds.apply(name, original)
        if name not in self:
            return folded.to(original.dtype)
        parts = []
        for projection in self._projections[name]:
            w_OC = self._format.decode(self._encode(projection, folded))
            parts.append(w_OC.T if projection.transposed else w_OC)
        return torch.cat(parts)

    def _encode(self, projection: Projection, folded: Tensor) -> dict[str, Tensor]:
        w_OC, rows = folded.T if projection.transposed else folded, projection.rows
        own_OC = w_OC[rows.start : rows.end] if rows else w_OC
        return self._format.encode(own_OC, self._shared_absmax(projection, folded))

    def _shared_absmax(self, projection: Projection, folded: Tensor) -> Tensor | None:
        """Per tensor, the range that fused matrices share. vLLM would otherwise round again."""
        if self._scheme.weights.rows is not None:
            return None
        for name in self._fused[projection.fused]:
            if name not in self._absmax:
                own = name == projection.tensor
                values = folded if own else self._folds.apply(name, self._weights.read(name))
                self._absmax[name] = float(torch.stack(values.aminmax()).abs().max())
        return folded.new_tensor(max(self._absmax[name] for name in self._fused[projection.fused]))
