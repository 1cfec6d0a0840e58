"""Orders the steps of a shard into batches that can be searched together."""

from collections.abc import Iterator, Mapping, Sequence

from ray_smooth.plan.policy import Step, by_layer
from ray_smooth.plan.site import Tap
from ray_smooth.plan.sizes import elements
from ray_smooth.plan.stacked import Shapes

_SHARD_ELEMENTS = 1 << 28
_SHARD_LAYERS = 4


def shards(every: Sequence[Step], shapes: Shapes) -> list[list[Step]]:
    """Runs of whole layers. The model alone decides them, so more searchers give the same bytes."""
    found: list[list[Step]] = []
    layers = size = 0
    for steps in by_layer(every).values():
        if not found or layers == _SHARD_LAYERS or size >= _SHARD_ELEMENTS:
            found.append([])
            layers = size = 0
        found[-1] += steps
        layers, size = layers + 1, size + elements(steps, shapes)
    return found


def batches(
    steps: Sequence[Step], taps: Mapping[str, Tap], shapes: Shapes, budget: int
) -> Iterator[list[Step]]:
    """Sites of one shape, about `budget` elements in all, after the sites that they depend on."""
    depth_of: dict[str, int] = {}
    alike: dict[tuple[object, ...], list[Step]] = {}
    for step in steps:
        site = step.site
        used = [*site.taps, *(part.tensor for part in site.slices)]
        depth = 1 + max(depth_of.get(name, 0) for name in used)
        depth_of |= dict.fromkeys(used, depth)
        form = tuple((shapes[p.tensor], p.axis, p.span, p.scored) for p in site.slices)
        stream = tuple(taps[name].stream for name in site.taps)
        bank = "" if site.expert is None else site.layer.name
        key = depth, site.applier, step.alpha, site.ties, stream, form, bank
        alike.setdefault(key, []).append(step)
    for _, members in sorted(alike.items(), key=lambda item: item[0][:1]):
        size = max(budget // elements(members[:1], shapes), 1)
        for start in range(0, len(members), size):
            yield members[start : start + size]
