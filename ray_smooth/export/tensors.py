"""Quantizes a model's tensors from their float32 folds, for the export and for evaluation alike."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.export.levels import LevelReader, row_sums
from ray_smooth.export.selection import Selection
from ray_smooth.numbers.formats import NumberFormat, Rounded
from ray_smooth.numbers.packing import TensorSpec
from ray_smooth.numbers.steps import ONE_SCALE
from ray_smooth.plan.site import Projection

Lazy = Callable[[], Tensor]  # computes a tensor if it is needed


def own_rows(projection: Projection, tensor: Tensor) -> Tensor:
    """A view of a projection's part of its tensor, as outputs by inputs."""
    w_OC, rows = tensor.T if projection.transposed else tensor, projection.rows
    return w_OC[rows.start : rows.end : rows.stride or 1] if rows else w_OC


class QuantizedModel:
    """What an export makes of each tensor of `weights`.

    A module that `levels` holds is taken from there, and any other is rounded to nearest. All is
    computed on the device of `weights`.
    """

    def __init__(
        self,
        weights: Weights,
        selection: Selection,
        folds: Folds,
        ranges: Mapping[str, float],
        levels: LevelReader | None = None,
    ) -> None:
        self._weights, self.selection = weights, selection
        self._folds, self.ranges = folds, ranges
        self._levels = levels and replace(levels, beside=weights.shards)
        self.projections, self._fused = selection.by_tensor, selection.fused_tensors
        self._absmax: dict[str, float] = {}

    def __contains__(self, name: object) -> bool:
        """Whether the tensor is quantized."""
        return name in self.projections

    def format(self, projection: Projection) -> NumberFormat:
        return self.selection.format(projection, self._weights.dtypes[projection.tensor])

    def describe_module(self, projection: Projection) -> dict[str, TensorSpec]:
        own = self.format(projection).describe(*projection.shape(self._weights.shapes))
        return own | dict.fromkeys(self._input_scale(projection), ONE_SCALE)

    def encode(self, projection: Projection, folded: Lazy) -> tuple[dict[str, Tensor], Lazy]:
        """The tensors that take a module's place, and a function for its values' `row_sums`."""
        inputs = self._input_scale(projection)
        if ready := self._ready(projection):
            return ready[0] | inputs, ready[1]
        rounded = self._nearest(projection, folded())
        return self.format(projection).pack(rounded) | inputs, lambda: row_sums(rounded.values())

    def served(self, name: str, original: Tensor) -> Tensor:
        """The values that a server computes with in place of `original`."""
        if name not in self:
            return self.unrounded(name, original)
        values = torch.empty_like(original, dtype=torch.float32)
        folded = cache(lambda: self._folds.apply(name, original))
        for projection in self.projections[name]:
            own_rows(projection, values).copy_(self.served_matrix(projection, folded))
        return values

    def served_matrix(self, projection: Projection, folded: Lazy) -> Tensor:
        form, ready = self.format(projection), self._ready(projection)
        return form.computed(
            form.unpack(ready[0]) if ready else self._nearest(projection, folded())
        )

    def unrounded(self, name: str, original: Tensor) -> Tensor:
        """The values that a server would compute with, if the tensor were not quantized."""
        return self._folds.apply(name, original).to(original.dtype)

    def _input_scale(self, projection: Projection) -> dict[str, Tensor]:
        """The tensor that holds the static range of the module's input, if its scheme has one."""
        inputs = self.selection.schemes[projection.module].activations
        if not (inputs and inputs.format.has_one_range):
            return {}
        absmax = torch.tensor([self.ranges.get(projection.tap, 0.0)])
        return inputs.format.steps.pack_input(absmax, inputs.levels)

    def _ready(self, projection: Projection) -> tuple[dict[str, Tensor], Lazy] | None:
        """A module's tensors and `row_sums`, if the levels or the source hold them already."""
        if self._levels and projection.module in self._levels:
            stored, sums_O = self._levels.read(projection.module)
            return stored, lambda: sums_O
        if projection.module not in self.selection.kept:
            return None
        form, own = self.format(projection), self._weights.read_stored(projection.tensor)
        specs = form.describe(*projection.shape(self._weights.shapes))
        kept = {key: own[key].to(spec.dtype).view(spec.shape) for key, spec in specs.items()}
        return kept, lambda: row_sums(form.unpack(kept).values())

    def _nearest(self, projection: Projection, folded: Tensor) -> Rounded:
        shared_absmax = self._shared_absmax(projection, folded)
        return self.format(projection).nearest(
            own_rows(projection, folded).contiguous(), shared_absmax
        )

    def _shared_absmax(self, projection: Projection, folded: Tensor) -> Tensor | None:
        """The range that fused matrices share, if the scheme has one. vLLM keeps only one."""
        if not self.selection.schemes[projection.module].weights.format.has_one_range:
            return None
        for name in self._fused[projection.fused]:
            if name not in self._absmax:
                own = name == projection.tensor
                values = folded if own else self._folds.apply(name, self._weights.read(name))
                self._absmax[name] = float(torch.stack(values.aminmax()).abs().max())
        return folded.new_tensor(max(self._absmax[name] for name in self._fused[projection.fused]))


class AlreadyQuantized(QuantizedModel):
    """A checkpoint whose weights are served as they decode. Only its activations are rounded."""

    def served(self, name: str, original: Tensor) -> Tensor:
        return original

    def served_matrix(self, projection: Projection, folded: Lazy) -> Tensor:
        return folded()
