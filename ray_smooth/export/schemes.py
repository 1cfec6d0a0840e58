"""Gives each module its scheme, from the preset and the user's exceptions."""

from collections.abc import Iterable, Mapping

from ray_smooth.errors import SmoothError
from ray_smooth.numbers.formats import FORMATS
from ray_smooth.numbers.packing import INTEGER_BYTES
from ray_smooth.numbers.quantizers import Quantizer, Scheme
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.patterns import Patterns
from ray_smooth.plan.site import Projection, Site
from ray_smooth.settings.schema import ActivationQuant, Preset, Quant, WeightQuant, read_preset


def scheme_of(quant: Quant, preset: Preset | None = None) -> Scheme:
    """The scheme of the settings, or that of another preset with their group size."""

    def quantizer(side: ActivationQuant | WeightQuant) -> Quantizer:
        size = FORMATS[side.type].columns or quant.group_size
        return Quantizer(side.type, side.granularity, size)

    sides = preset or quant
    activations = quantizer(sides.activations) if sides.activations else None
    return Scheme(activations, quantizer(sides.weights))


def module_schemes(layout: Layout, quant: Quant) -> dict[str, Scheme | None]:
    """Each projection's scheme by its module, or None for one that stays unquantized."""
    patterns, rules = Patterns(layout), quant.per_module or {}
    for pattern, name in rules.items():
        if (pattern, name) == ("lm_head", None):
            continue
        if reason := patterns.why_unmatched(pattern):
            raise SmoothError(f"quant.per_module: {reason}")
        if name and not any(patterns.first((pattern,), p.modules) for p in layout.projections):
            raise SmoothError(f"quant.per_module: {pattern!r} covers nothing that is quantized.")
    if quant.experts and all(projection.expert is None for projection in layout.projections):
        raise SmoothError(f"This model has no routed experts. Use quant={quant.experts}.")

    presets = {name: read_preset(name) for name in rules.values() if name}
    schemes = {
        (name, routed): scheme_of(quant, preset.of(routed))
        for name, preset in (*presets.items(), ("", quant))
        for routed in (False, True)
    }
    latest_first = tuple(reversed(rules))

    def choose(projection: Projection) -> Scheme | None:
        pattern = patterns.first(latest_first, projection.modules)
        name = "" if pattern is None else rules[pattern]
        if name is None:
            return None
        scheme = schemes[name, projection.expert is not None]
        # vLLM finds an absorbed module's weights by running it on an identity matrix, which a
        # static scale would distort. It also casts the cache to int8 if the weights are.
        unsafe = scheme.needs_range or scheme.weights.format.packing == INTEGER_BYTES
        return None if projection.absorbed and unsafe else scheme

    return {projection.module: choose(projection) for projection in layout.projections}


def site_schemes(layout: Layout, quant: Quant, sites: Iterable[Site]) -> Mapping[str, Scheme]:
    """The scheme that each site is searched for: that of its coarsest sink, or else the preset."""
    by_module, usual = module_schemes(layout, quant), scheme_of(quant)
    by_tensor = {p.tensor: by_module[p.module] for p in layout.projections}

    def coarsest(site: Site) -> Scheme:
        own = filter(None, (by_tensor.get(sink.tensor) for sink in site.sinks))
        return min(own, key=lambda scheme: scheme.weights.levels.bits, default=usual)

    return {site.name: coarsest(site) for site in sites}
