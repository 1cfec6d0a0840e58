"""Orders the sites of a shard into batches that can be searched together."""

from collections.abc import Iterator, Mapping, Sequence

from ray_smooth.numbers.quantizers import Scheme
from ray_smooth.plan.policy import PlannedSite, by_layer
from ray_smooth.plan.site import Tap
from ray_smooth.plan.sizes import elements
from ray_smooth.plan.stacked import Shapes

_SHARD_ELEMENTS = 1 << 28
_SHARD_LAYERS = 4


def shards(every: Sequence[PlannedSite], shapes: Shapes) -> list[list[PlannedSite]]:
    """Runs of whole layers. The model alone decides them, so more searchers give the same bytes."""
    found: list[list[PlannedSite]] = []
    layers = size = 0
    for applied in by_layer(every).values():
        if not found or layers == _SHARD_LAYERS or size >= _SHARD_ELEMENTS:
            found.append([])
            layers = size = 0
        found[-1] += applied
        layers, size = layers + 1, size + elements(applied, shapes)
    return found


def shard_name(shard: Sequence[PlannedSite]) -> str:
    first, last = shard[0].site.layer, shard[-1].site.layer
    return first.name if first == last else f"{first.name} to {last.index}"


def batches(
    applied: Sequence[PlannedSite],
    taps: Mapping[str, Tap],
    shapes: Shapes,
    schemes: Mapping[str, Scheme],
    budget: int,
) -> Iterator[list[PlannedSite]]:
    """Sites of one shape and scheme, about `budget` elements, after those that they depend on."""
    depth_of: dict[str, int] = {}
    alike: dict[tuple[object, ...], list[PlannedSite]] = {}
    for planned in applied:
        site = planned.site
        used = [*site.taps, *(part.tensor for part in site.slices)]
        depth = 1 + max(depth_of.get(name, 0) for name in used)
        depth_of |= dict.fromkeys(used, depth)
        form = tuple((shapes[p.tensor], p.axis, p.span, p.scored) for p in site.slices)
        stream = tuple(taps[name].stream for name in site.taps)
        experts_of = "" if site.expert is None else site.layer.name
        key = (
            depth,
            site.applier,
            planned.alpha,
            site.ties,
            stream,
            form,
            experts_of,
            schemes[site.name],
        )
        alike.setdefault(key, []).append(planned)
    for _, members in sorted(alike.items(), key=lambda item: item[0][:1]):
        size = max(budget // elements(members[:1], shapes), 1)
        for start in range(0, len(members), size):
            yield members[start : start + size]
