"""What a plan will take, in bytes."""

import math
from collections.abc import Sequence

from ray_smooth.plan.policy import Plan, Step
from ray_smooth.plan.wiring import Shapes


def elements(steps: Sequence[Step], shapes: Shapes) -> int:
    tensors = {part.tensor for step in steps for part in step.site.slices}
    return sum(math.prod(shapes[name]) for name in tensors)


def searcher_memory(plan: Plan, shapes: Shapes) -> int:
    """The largest site, in the six float32 copies that judging a candidate takes."""
    return 24 * max(elements([step], shapes) for step in plan.steps)


def converter_memory(plan: Plan, shapes: Shapes) -> int:
    """The gate holds the largest layer as stored and in float32, with room for one more copy."""
    layers = {layer.name: 0 for layer in plan.by_layer()}
    for name, shape in shapes.items():
        while name and name not in layers:
            name = name.rpartition(".")[0]
        if name:
            layers[name] += math.prod(shape)
    return 12 * max(layers.values())


def rows_size(plan: Plan, rows: int, dtype: str) -> int:
    return sum(tap.width for tap in plan.taps) * rows * _bytes(dtype)


def engine_memory(shapes: Shapes, dtype: str, ranks: int) -> int:
    """The weights on one rank."""
    return sum(map(math.prod, shapes.values())) * _bytes(dtype) // ranks


def _bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2
