"""Finds the modules of a quantized source that can go into the export as they are."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ray_smooth.checkpoint.decoded import DecodedEntry
from ray_smooth.checkpoint.shards import DTYPES, Entry
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.export.selection import Selection
from ray_smooth.plan.site import Projection
from ray_smooth.utils.grouping import lists_by_key


def keepable(
    selection: Selection, entries: Mapping[str, Entry], weights: Callable[[], Weights] | None
) -> list[Projection]:
    """The modules that have their target format. `weights` is None if they cannot be read.

    vLLM gives fused matrices the scale of one of them, so those must have the same.
    """
    fused = lists_by_key((p.fused, p) for p in selection.projections)

    def has_one_scale(some: list[Projection]) -> bool:
        quantizer = selection.schemes[some[0].module].weights
        if len(some) == 1 or not quantizer.format.has_one_range or weights is None:
            return True
        key = "weight_global_scale" if quantizer.format.steps.has_global_scale else "weight_scale"
        return len({float(weights().read_stored(p.tensor, [key])[key]) for p in some}) == 1

    def has_its_steps(projection: Projection) -> bool:
        def steps() -> Tensor:
            if weights is None:
                return torch.ones(())
            return (
                weights().read_stored(projection.tensor, ["weight_scale"])["weight_scale"].float()
            )

        return selection.format(projection).steps.allows(steps)

    return [
        projection
        for some in fused.values()
        if all(_has_format(selection, p, entries[p.tensor]) and has_its_steps(p) for p in some)
        and has_one_scale(some)
        for projection in some
    ]


def best_unsmoothed(selection: Selection, keepable: Collection[Projection]) -> set[str]:
    """The tensors that lose more by a second rounding than smoothing can win back.

    Only integer activations gain enough from smoothing to pay for that.
    """
    inputs = {p.tensor: selection.schemes[p.module].activations for p in keepable}
    return {tensor for tensor, own in inputs.items() if not (own and own.levels.integer)}


def with_kept(
    selection: Selection, keepable: Collection[Projection], folded: Collection[str]
) -> Selection:
    """Keep the modules that no fold touches. Fused matrices are kept together or not at all."""
    changed = {p.fused for p in keepable if p.tensor in folded}
    return replace(selection, kept=frozenset(p.module for p in keepable if p.fused not in changed))


def _has_format(selection: Selection, projection: Projection, entry: Entry) -> bool:
    if not isinstance(entry, DecodedEntry) or projection.rows or projection.transposed:
        return False
    found, wanted = entry.encoding.format, selection.format(projection, DTYPES[entry.dtype])
    if replace(found, steps=wanted.steps) != wanted:
        return False
    tensors = wanted.describe(*entry.shape)
    return tensors.keys() == entry.stored.keys() and all(
        spec.dtype == (stored := DTYPES[entry.stored[key].dtype])
        # A wider float holds the same step.
        or (spec.dtype.is_floating_point and spec.dtype.itemsize > stored.itemsize)
        for key, spec in tensors.items()
    )
