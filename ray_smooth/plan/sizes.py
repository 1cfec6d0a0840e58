"""What a plan will take, in bytes."""

import math
from collections.abc import Iterable, Sequence

from ray_smooth.plan.names import numbered
from ray_smooth.plan.policy import Plan, Step
from ray_smooth.plan.site import Layer
from ray_smooth.plan.stacked import Shapes

LIBRARIES = 1 << 30  # what torch and transformers take in each process
GATE_EXPERT_ELEMENTS = 1 << 27  # the gate takes a layer's experts in groups of about this size
SAMPLED_SINK_ROWS = 4096  # of the experts that read one norm


def elements(steps: Sequence[Step], shapes: Shapes) -> int:
    tensors = {part.tensor for step in steps for part in step.site.slices}
    return sum(math.prod(shapes[name]) for name in tensors)


def searcher_memory(plan: Plan, shapes: Shapes) -> int:
    """The largest site, in the six float32 copies that judging a candidate takes."""

    def held(step: Step) -> int:
        sinks = step.site.sinks
        if step.site.from_norm and any(part.share < 1 for part in sinks):
            return 2 * SAMPLED_SINK_ROWS * sinks[0].span.width
        return elements([step], shapes)

    return 24 * max(map(held, plan.steps))


def layer_elements(layers: Iterable[Layer], shapes: Shapes) -> dict[Layer, tuple[int, int]]:
    """Each layer's values outside its experts, and in them."""
    by_name = {layer.name: layer for layer in layers}
    counts = {layer: [0, 0] for layer in by_name.values()}
    for name, shape in shapes.items():
        for above in numbered(name):
            if layer := by_name.get(above):
                routed = bool(layer.bank) and (".experts." in name or name.endswith("]"))
                counts[layer][routed] += math.prod(shape)
    return {layer: (own, routed) for layer, (own, routed) in counts.items()}


def converter_memory(plan: Plan, shapes: Shapes) -> int:
    """The gate holds the largest layer as stored and in float32, with room for one more copy."""
    layers = layer_elements(plan.by_layer(), shapes).values()
    return 12 * max(own + min(routed, 2 * GATE_EXPERT_ELEMENTS) for own, routed in layers)


def evaluator_memory(layers: Sequence[Layer], shapes: Shapes) -> int:
    """A whole layer twice, as transformers stacks its experts, and all that lies around them."""
    sizes = [sum(pair) for pair in layer_elements(layers, shapes).values()]
    return 8 * max(sizes) + 4 * (sum(map(math.prod, shapes.values())) - sum(sizes))


def rows_size(plan: Plan, rows: int, expert_rows: int, dtype: str) -> int:
    values = sum(tap.width * (rows if tap.expert is None else expert_rows) for tap in plan.taps)
    return values * value_bytes(dtype)


def engine_memory(shapes: Shapes, dtype: str, ranks: int) -> int:
    """The weights on one rank."""
    return sum(map(math.prod, shapes.values())) * value_bytes(dtype) // ranks


def value_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2
