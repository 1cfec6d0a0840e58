"""Gives each module its scheme, from the preset and the user's exceptions."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ray_smooth.errors import SmoothError
from ray_smooth.export.kernels import GROUPS, as_computed, find_kernel
from ray_smooth.numbers.formats import FORMATS
from ray_smooth.numbers.packing import INTEGER_BYTES
from ray_smooth.numbers.quantizers import Quantizer, Scheme
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.patterns import Patterns
from ray_smooth.plan.site import Projection, Site
from ray_smooth.plan.stacked import Shapes
from ray_smooth.settings.schema import ActivationQuant, Preset, Quant, WeightQuant, read_preset


def scheme_of(quant: Quant, preset: Preset | None = None, routed: bool = False) -> Scheme:
    """The scheme of the settings, or that of another preset with their group size."""

    def quantizer(side: ActivationQuant | WeightQuant) -> Quantizer:
        size = FORMATS[side.type].columns or quant.group_size
        return Quantizer(side.type, side.granularity, size)

    sides = (preset or quant).of(routed)
    activations = quantizer(sides.activations) if sides.activations else None
    return as_computed(Scheme(activations, quantizer(sides.weights)), routed)


def fitting_group(projections: Iterable[Projection], shapes: Shapes, wanted: int) -> int | None:
    """The largest group of integers, up to the wanted one, that the kernels take in all these."""
    widths = {projection.shape(shapes)[1] for projection in projections}
    sizes = (size for size in GROUPS if size <= max(wanted, min(GROUPS)))
    return max((size for size in sizes if not any(width % size for width in widths)), default=None)


def outer_patterns(layout: Layout, quant: Quant) -> tuple[str, ...]:
    """The patterns of `quant.per_module` that give a scheme, and cover nothing in the stacks.

    Only those reach outside, so that a `*` leaves the head and the towers alone.
    """
    patterns, given = Patterns(layout), (p for p, name in (quant.per_module or {}).items() if name)
    return tuple(
        pattern
        for pattern in given
        if not any(patterns.first((pattern,), p.modules) for p in layout.projections)
    )


def module_schemes(layout: Layout, quant: Quant) -> dict[str, Scheme | None]:
    """Each projection's scheme by its module, or None for one that stays unquantized."""
    patterns, rules, outer = Patterns(layout), quant.per_module or {}, outer_patterns(layout, quant)
    for pattern, name in rules.items():
        if (pattern, name) == ("lm_head", None):
            continue
        if reason := patterns.why_unmatched(pattern):
            raise SmoothError(f"quant.per_module: {reason}")
        covered = (patterns.first((pattern,), p.modules) for p in layout.outer)
        if pattern in outer and not any(covered):
            raise SmoothError(f"quant.per_module: {pattern!r} covers nothing that is quantized.")
    if quant.experts and all(projection.expert is None for projection in layout.projections):
        raise SmoothError(f"This model has no routed experts. Use quant={quant.experts}.")

    presets = {name: read_preset(name) for name in rules.values() if name} | {"": quant}
    schemes = {
        (name, routed): scheme_of(quant, preset, routed)
        for name, preset in presets.items()
        for routed in (False, True)
    }
    latest_first = tuple(reversed(rules))
    outside = tuple(pattern for pattern in latest_first if pattern in outer or not rules[pattern])

    def choose(projection: Projection) -> Scheme | None:
        pattern = patterns.first(outside if projection.outer else latest_first, projection.modules)
        name = "" if pattern is None else rules[pattern]
        if name is None or (projection.outer and not name):
            return None
        scheme = schemes[name, projection.expert is not None]
        if projection.absorbed:
            is_named = (pattern or "").endswith(projection.module.rpartition(".")[2])
            return scheme if _may_be_absorbed(scheme, is_named) else None
        if projection.expert is not None:
            return _for_experts(scheme, projection, is_asked=bool(presets[name].experts))
        return scheme

    return {p.module: choose(p) for p in (*layout.projections, *layout.outer)}


def _may_be_absorbed(scheme: Scheme, is_named: bool) -> bool:
    """Where the user has named the module, it is enough that vLLM takes it.

    vLLM finds its weights by running it on an identity matrix, which a static scale would distort.
    It also casts the cache to int8 if the weights are.
    """
    if is_named:
        return not scheme.needs_range and scheme.weights.format.packing != INTEGER_BYTES
    kernel = find_kernel(scheme, routed=False)
    return bool(kernel and kernel.absorbs)


def _for_experts(scheme: Scheme, projection: Projection, is_asked: bool) -> Scheme:
    """The scheme with unrounded activations, if only that runs on a GPU."""
    plain = as_computed(replace(scheme, activations=None), routed=True)
    own, other = (find_kernel(one, routed=True) for one in (scheme, plain))
    if not (own and other and other.biased):
        return scheme
    runs = own.vllm.has_gpus or is_asked
    return plain if projection.is_biased_expert or not runs else scheme


def site_schemes(layout: Layout, quant: Quant, sites: Iterable[Site]) -> Mapping[str, Scheme]:
    """The scheme that each site is searched for: that of its coarsest sink, or else the preset."""
    by_module, usual = module_schemes(layout, quant), scheme_of(quant)
    by_tensor = {p.tensor: by_module[p.module] for p in layout.projections}

    def coarsest(site: Site) -> Scheme:
        own = filter(None, (by_tensor.get(sink.tensor) for sink in site.sinks))
        return min(own, key=lambda scheme: scheme.weights.levels.bits, default=usual)

    return {site.name: coarsest(site) for site in sites}
