"""Cuts the modules to round into batches, each of which is one task and one file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ray_smooth.plan.site import Layer, Projection
from ray_smooth.plan.sizes import ROUNDED_ELEMENTS
from ray_smooth.plan.stacked import Shapes


@dataclass(frozen=True)
class Batch:
    """A layer's routed experts, a few at a time, or all its other modules."""

    name: str
    layer: Layer
    projections: Sequence[Projection]


def batches(projections: Sequence[Projection], shapes: Shapes) -> list[Batch]:
    """The model alone decides them, so more workers give the same bytes."""
    layers: dict[Layer, dict[int | None, list[Projection]]] = {}
    for projection in projections:
        layers.setdefault(projection.layer, {}).setdefault(projection.expert, []).append(projection)
    found = []
    for layer, by_expert in layers.items():
        if dense := by_expert.pop(None, None):
            found.append(Batch(layer.name, layer, dense))
        if experts := list(by_expert.values()):
            count = max(ROUNDED_ELEMENTS // sum(math.prod(p.shape(shapes)) for p in experts[0]), 1)
            for start in range(0, len(experts), count):
                some = [p for expert in experts[start : start + count] for p in expert]
                name = f"{layer.name}.experts.{some[0].expert}-{some[-1].expert}"
                found.append(Batch(name, layer, some))
    return found
