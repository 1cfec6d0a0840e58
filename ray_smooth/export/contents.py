"""Which tensors an export holds for each of the source's, and under which names."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ray_smooth.checkpoint.weights import Weights
from ray_smooth.export.selection import Selection
from ray_smooth.export.tensors import QuantizedModel
from ray_smooth.numbers.packing import Stored, TensorSpec
from ray_smooth.numbers.quantizers import KV_CACHE
from ray_smooth.numbers.steps import ONE_SCALE
from ray_smooth.plan.site import Projection
from ray_smooth.plan.spellings import biased_expert_name, has_bare_scales
from ray_smooth.plan.stacked import part_name, whole_name
from ray_smooth.utils.grouping import lists_by_key


def moved_tensors(selection: Selection) -> dict[str, str]:
    """The export's name for each tensor that it holds unquantized under another."""
    biases = {}
    for projection in selection.projections:
        if projection.is_biased_expert and projection.expert is not None:
            bias = part_name(f"{whole_name(projection.tensor)[0]}_bias", projection.expert)
            biases[bias] = biased_expert_name(projection, "bias")
    return {**selection.untied, **biases}


class Contents:
    """`moved` is the result of `moved_tensors`, for these weights or for all."""

    def __init__(self, weights: Weights, model: QuantizedModel, moved: Mapping[str, str]) -> None:
        self._weights, self.model, self.moved = weights, model, moved
        self._caches = lists_by_key((tap.projected_by, tap) for tap in model.selection.caches)

    def __contains__(self, name: object) -> bool:
        """Whether the export has other tensors in this one's place."""
        return name in self.model or name in self.moved

    def describe(self, name: str) -> dict[str, TensorSpec]:
        """What the export has beside a tensor of the source, or in its place."""
        found = {f"{tap.name}_scale": ONE_SCALE for tap in self._caches.get(name, ())}
        if name in self.moved:
            found[self.moved[name]] = TensorSpec(
                self._weights.dtypes[name], self._weights.shapes[name]
            )
        for projection in self.model.projections.get(name, ()):
            for key, spec in self.model.describe_module(projection).items():
                if own := _name(projection, key):
                    shape = _shape(projection, spec.shape)
                    if own in found:
                        shape = (found[own].shape[0] + shape[0], *shape[1:])
                    found[own] = TensorSpec(spec.dtype, shape)
        return found

    def named(self, name: str, modules: Mapping[Projection, Stored]) -> dict[str, Tensor]:
        """The same tensors but a moved one, given the encoding of each of its `modules`."""
        step = KV_CACHE.format.steps.plain
        found = {
            f"{tap.name}_scale": step(torch.tensor([self.model.ranges[tap.name]]), KV_CACHE.levels)
            for tap in self._caches.get(name, ())
        }
        for projection, stored in modules.items():
            for key, x in stored.items():
                if own := _name(projection, key):
                    if own in found:  # the rows of the gate and of the up take turns
                        found[own] = torch.stack([found[own], x], 1).flatten(0, 1)
                    else:
                        found[own] = x.view(_shape(projection, tuple(x.shape)))
        return found


def _name(projection: Projection, key: str) -> str | None:
    if not projection.is_biased_expert:
        return f"{projection.module}.{key}"
    return None if key == "weight_shape" else biased_expert_name(projection, key)


def _shape(projection: Projection, shape: tuple[int, ...]) -> tuple[int, ...]:
    return () if shape == ONE_SCALE.shape and has_bare_scales(projection) else shape
