"""Chooses the modules to quantize, and refuses what vLLM could not load."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from ray_smooth.errors import SmoothError
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.patterns import Patterns
from ray_smooth.plan.site import Projection, Tap
from ray_smooth.plan.stacked import Shapes
from ray_smooth.scales.quantizers import Scheme
from ray_smooth.search.choose import scheme_of
from ray_smooth.settings.schema import Quant

# The granularities of activations and weights that vLLM has kernels for.
_PLAIN = {(a, w) for a in ("token", "tensor") for w in ("channel", "tensor")}
_LINEAR = {"int8": _PLAIN, "fp8": _PLAIN | {("group", "block")}}
_EXPERTS = {
    "int8": {("token", "channel")},
    "fp8": {("token", "channel"), ("tensor", "tensor"), ("group", "block")},
}


@dataclass(frozen=True)
class Selection:
    scheme: Scheme
    projections: tuple[Projection, ...]
    ignored: tuple[Projection, ...]
    caches: tuple[Tap, ...]  # q, k and v, where the KV cache is quantized
    shared_ranges: tuple[tuple[str, ...], ...]  # the taps of each layer's experts, if static

    @property
    def static_taps(self) -> list[str]:
        """Those whose range calibration must give."""
        inputs = dict.fromkeys(p.tap for p in self.projections if self.scheme.static)
        return [*inputs, *(tap.name for tap in self.caches)]

    def unobserved(self, observed: Collection[str]) -> str | None:
        """Why the static scales cannot be made."""
        if missing := [tap for tap in self.static_taps if tap not in observed]:
            return (
                f"A static scale needs statistics, and {len(missing)} activations are not "
                f"observed, such as {missing[0]}. Observe them, name their modules in "
                "quant.ignore, or choose a dynamic scheme."
            )
        return None


def select(layout: Layout, quant: Quant) -> Selection:
    patterns = Patterns(layout)
    for pattern in quant.ignore:
        if pattern != "lm_head" and (reason := patterns.why_unmatched(pattern)):
            raise SmoothError(f"quant.ignore: {reason}")
    parts: dict[bool, list[Projection]] = {False: [], True: []}
    first: dict[str, tuple[Projection, bool]] = {}
    for projection in layout.projections:
        ignored = bool(patterns.first(quant.ignore, (projection.module, *projection.aliases)))
        parts[ignored].append(projection)
        unit = projection.fused if projection.expert is None else projection.layer.name
        other, its = first.setdefault(unit, (projection, ignored))
        if its != ignored:
            raise SmoothError(
                f"quant.ignore covers only one of {other.module} and {projection.module}, which "
                "vLLM runs as one. Ignore all of q, k and v, of gate and up, or of the experts."
            )
    if not parts[False]:
        raise SmoothError("quant.ignore leaves nothing to quantize.")
    scheme, quantized = scheme_of(quant), tuple(parts[False])
    caches = tuple(tap for tap in layout.taps if quant.kv_cache and tap.role != "input")
    static = {projection.tap for projection in quantized if scheme.static}
    shared: dict[str, list[str]] = {}
    for tap in layout.taps:
        if tap.expert is not None and tap.name in static:
            shared.setdefault(tap.layer.name, []).append(tap.name)
    return Selection(
        scheme, quantized, tuple(parts[True]), caches, tuple(map(tuple, shared.values()))
    )


def check_exportable(selection: Selection, shapes: Shapes, observed: Collection[str]) -> None:
    activations, weights = selection.scheme.activations, selection.scheme.weights
    pair = activations.granularity, weights.granularity
    scheme = (
        f"{activations.type} activations per {pair[0]} and {weights.type} weights per {pair[1]}"
    )
    if activations.type != weights.type or pair not in _LINEAR[weights.type]:
        raise SmoothError(f"vLLM cannot load {scheme}. Export one of the quant= presets.")
    for projection in selection.projections:
        if projection.expert is not None and pair not in _EXPERTS[weights.type]:
            raise SmoothError(
                f"vLLM cannot load experts with {scheme}. Use quant=int8_dynamic or an FP8 preset, "
                "or leave the experts out with 'quant.ignore=[*.experts]'."
            )
        if projection.transposed:
            raise SmoothError(
                f"compressed-tensors has no form for transposed weights such as {projection.tensor}"
                ". Leave export off, and give model/ to another quantizer."
            )
        if activations.columns and shapes[projection.tensor][1] % activations.columns:
            raise SmoothError(
                f"{projection.module} has {shapes[projection.tensor][1]} inputs, which vLLM cannot "
                f"cut into groups of {activations.columns}. Use quant=fp8_dynamic."
            )
    for one, after in pairwise(selection.projections if activations.columns else ()):
        rows = one.rows.size if one.rows else shapes[one.tensor][0]
        if one.fused == after.fused and rows % weights.group_size:
            raise SmoothError(
                f"{one.module} has {rows} outputs, so its blocks would run into {after.module}, "
                "which vLLM fuses with it. Use quant=fp8_dynamic."
            )
    if reason := selection.unobserved(observed):
        raise SmoothError(reason)
