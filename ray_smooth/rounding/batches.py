"""Cuts the modules to round into batches, each of which is one file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ray_smooth.plan.site import Layer, Projection
from ray_smooth.plan.sizes import rounded_elements
from ray_smooth.plan.stacked import Shapes
from ray_smooth.utils.grouping import lists_by_key


@dataclass(frozen=True)
class Batch:
    """A layer's routed experts, a few at a time, or all its other modules."""

    name: str
    layer: Layer
    projections: Sequence[Projection]


def batches(projections: Sequence[Projection], shapes: Shapes, roomy: bool) -> list[Batch]:
    """The model and the kind of device decide them, so more workers give the same bytes."""
    found = []
    for layer, own in lists_by_key((p.layer, p) for p in projections).items():
        by_expert = lists_by_key((p.expert, p) for p in own)
        if dense := by_expert.pop(None, None):
            found.append(Batch(layer.name, layer, dense))
        if experts := list(by_expert.values()):
            each = sum(math.prod(p.shape(shapes)) for p in experts[0])
            count = max(rounded_elements(roomy) // each, 1)
            for start in range(0, len(experts), count):
                some = [p for expert in experts[start : start + count] for p in expert]
                name = f"{layer.name}.experts.{some[0].expert}-{some[-1].expert}"
                found.append(Batch(name, layer, some))
    return found
