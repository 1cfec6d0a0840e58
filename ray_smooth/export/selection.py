"""Chooses the modules to quantize, and how each is rounded."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch

from ray_smooth.errors import SmoothError
from ray_smooth.export.kernels import Kernel, find_kernel
from ray_smooth.export.schemes import module_schemes, scheme_of
from ray_smooth.numbers.formats import NumberFormat
from ray_smooth.numbers.quantizers import Scheme
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.patterns import Patterns
from ray_smooth.plan.site import Layer, Projection, Tap
from ray_smooth.settings.schema import Quant
from ray_smooth.utils.grouping import lists_by_key


@dataclass(frozen=True)
class Selection:
    scheme: Scheme  # the preset's
    schemes: Mapping[str, Scheme]  # by each quantized module
    projections: Sequence[Projection]
    ignored: tuple[Projection, ...]
    caches: Sequence[Tap]  # q, k and v, where the KV cache is quantized
    shared_ranges: tuple[tuple[str, ...], ...]  # the taps of each layer's experts, if static
    rounding: str
    kept: frozenset[str] = frozenset()  # modules that a quantized source has in their format
    raised: frozenset[str] = (
        frozenset()
    )  # units that have got more bits, and are rounded to nearest
    both_ends: tuple[Projection, ...] = ()  # the head and the embedding, quantized or not
    # By a tied tensor of which one end is quantized: the name under which the other end keeps it.
    untied: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def static_taps(self) -> list[str]:
        """Those whose range calibration must give."""
        inputs = (p.tap for p in self.projections if self.schemes[p.module].needs_range)
        return [*dict.fromkeys(inputs), *(tap.name for tap in self.caches)]

    @cached_property
    def static_fp8_taps(self) -> list[str]:
        """The inputs whose range serves only uneven levels, which lose nothing by a wider one."""
        even: dict[str, list[bool]] = {}
        for projection in self.projections:
            scheme = self.schemes[projection.module]
            if scheme.activations and scheme.needs_range:
                even.setdefault(projection.tap, []).append(scheme.activations.levels.even)
        return [tap for tap, own in even.items() if not any(own)]

    @cached_property
    def kernels(self) -> set[Kernel]:
        kinds = {(self.schemes[p.module], p.expert is not None) for p in self.projections}
        return {kernel for kind in kinds if (kernel := find_kernel(*kind))}

    @cached_property
    def exceptions(self) -> dict[str, str]:
        """The modules whose scheme is not the preset's, each with its own in words."""
        return self.exceptions_among(self.schemes)

    def exceptions_among(self, schemes: Mapping[str, Scheme]) -> dict[str, str]:
        usual, words = str(self.scheme), {own: str(own) for own in set(schemes.values())}
        return {name: words[own] for name, own in schemes.items() if words[own] != usual}

    @cached_property
    def outer(self) -> list[Projection]:
        return [p for p in self.projections if p.outer]

    @cached_property
    def rounded(self) -> list[Projection]:
        """Those that the round stage takes. The others go to the nearest level as they are read."""
        fresh = (p for p in self.projections if p.module not in self.kept)
        return [p for p in fresh if self.compensates(p) or self.is_coarse(p)]

    @cached_property
    def by_tensor(self) -> dict[str, list[Projection]]:
        return lists_by_key((p.tensor, p) for p in self.projections)

    @cached_property
    def fused_tensors(self) -> dict[str, list[str]]:
        """The tensors of each set of matrices that vLLM runs as one, by its `Projection.fused`."""
        return lists_by_key((p.fused, p.tensor) for p in self.projections)

    @cached_property
    def units(self) -> dict[str, list[Projection]]:
        """The projections of the stacks and the ends, by their `Projection.unit`."""
        return lists_by_key((p.unit, p) for p in self.projections if p.is_end or not p.outer)

    def with_raised(self, units: Mapping[str, Scheme | None]) -> Self:
        """These units in other schemes and rounded to nearest, or with None unquantized."""
        schemes = {
            p.module: scheme
            for p in self.projections
            if (scheme := units.get(p.unit, self.schemes[p.module]))
        }
        changed = [p for unit in units for p in self.units[unit]]
        taps = {p.tap for p in changed}
        return replace(
            self,
            schemes=schemes,
            projections=tuple(p for p in self.projections if p.module in schemes),
            ignored=(
                *self.ignored,
                *(p for p in changed if not p.outer and p.module not in schemes),
            ),
            untied=_untied(self.both_ends, schemes),
            shared_ranges=tuple(own for own in self.shared_ranges if taps.isdisjoint(own)),
            kept=self.kept.difference(p.module for p in changed),
            raised=self.raised.union(units),
        )

    def only(self, tensors: Collection[str]) -> Self:
        """What it takes to encode these tensors. The matrices fused with them share their range."""
        fused = dict.fromkeys(p.fused for name in tensors for p in self.by_tensor.get(name, ()))
        names = dict.fromkeys(name for first in fused for name in self.fused_tensors[first])
        projections = tuple(p for name in names for p in self.by_tensor[name])
        caches = tuple(tap for tap in self.caches if tap.projected_by in tensors)
        return self.part(projections, caches)

    def ends(self) -> Self:
        """What it takes to quantize the head, the embedding and the towers."""
        return self.part([p for p in self.outer if p.outer != "predictor"])

    def by_layer(self, layers: Iterable[Layer]) -> dict[Layer, Self]:
        """What it takes to quantize each layer."""
        projections = lists_by_key((p.layer, p) for p in self.projections)
        caches = lists_by_key((tap.layer, tap) for tap in self.caches)
        return {one: self.part(projections.get(one, ()), caches.get(one, ())) for one in layers}

    def part(self, projections: Sequence[Projection], caches: Sequence[Tap] = ()) -> Self:
        return replace(
            self,
            schemes={p.module: self.schemes[p.module] for p in projections},
            projections=projections,
            ignored=(),
            caches=caches,
            shared_ranges=(),
            kept=self.kept.intersection(p.module for p in projections),
        )

    def format(self, projection: Projection, dtype: torch.dtype = torch.bfloat16) -> NumberFormat:
        """How a module is stored. `dtype` is the model's."""
        form = self.schemes[projection.module].weights.format
        return replace(form, steps=form.steps.in_model(dtype))

    def kernel(self, projection: Projection) -> Kernel | None:
        return find_kernel(self.schemes[projection.module], projection.expert is not None)

    def compensates(self, projection: Projection) -> bool:
        """Whether a module is rounded with GPTQ."""
        if projection.unit in self.raised or projection.outer not in (None, "head"):
            return False
        if self.rounding == "gptq_4bit":
            return self.is_coarse(projection)
        return self.rounding != "nearest"

    def unobserved(self, observed: Collection[str]) -> str | None:
        """Why the static scales cannot be made."""
        if missing := [tap for tap in self.static_taps if tap not in observed]:
            return (
                f"A static scale needs statistics, and {len(missing)} activations are not "
                f"observed, such as {missing[0]}. Observe them, name their modules in "
                "quant.ignore, or choose a dynamic scheme."
            )
        return None

    def is_coarse(self, projection: Projection) -> bool:
        """Whether a module's weights have so few levels that their steps are searched."""
        return self.schemes[projection.module].weights.format.steps.searched


def select(layout: Layout, quant: Quant) -> Selection:
    patterns, wanted = Patterns(layout), module_schemes(layout, quant)
    for pattern in quant.ignore:
        if pattern != "lm_head" and (reason := patterns.why_unmatched(pattern)):
            raise SmoothError(f"quant.ignore: {reason}")
    schemes: dict[str, Scheme] = {}
    first: dict[str, tuple[Projection, bool]] = {}
    every = *layout.projections, *layout.outer
    for projection in every:
        ignored = bool(patterns.first(quant.ignore, projection.modules))
        if not ignored and (scheme := wanted[projection.module]):
            schemes[projection.module] = scheme
        other, its = first.setdefault(projection.unit, (projection, ignored))
        if schemes.get(other.module) != schemes.get(projection.module):
            cause = "ignore covers only one of" if its != ignored else "per_module tells apart"
            raise SmoothError(
                f"quant.{cause} {other.module} and {projection.module}, which vLLM runs as one. "
                "Name all of q, k and v, of gate and up, or of a layer's experts."
            )
    if not schemes:
        setting = "ignore" if quant.ignore else "per_module"
        raise SmoothError(f"quant.{setting} leaves nothing to quantize.")
    caches = tuple(tap for tap in layout.taps if quant.kv_cache and tap.role in ("q", "k", "v"))
    if quant.kv_cache and not caches:
        raise SmoothError(
            "This model's cache holds no keys and values that ray-smooth can give scales for. "
            "Remove quant.kv_cache. vLLM's --kv-cache-dtype works without them."
        )
    quantized = tuple(p for p in every if p.module in schemes)
    if ranged := [p.module for p in quantized if p.outer and schemes[p.module].needs_range]:
        raise SmoothError(
            f"Calibration does not see the input of {ranged[0]}, so it cannot have a static scale. "
            "Give it a scheme without one, such as fp8_dynamic, w8a16 or nvfp4a16."
        )
    ends = tuple(p for p in layout.outer if p.is_end)
    static = {p.tap for p in quantized if schemes[p.module].needs_range}
    routed = (tap for tap in layout.taps if tap.expert is not None and tap.name in static)
    shared = lists_by_key((tap.layer.name, tap.name) for tap in routed)
    return Selection(
        scheme=scheme_of(quant),
        schemes=schemes,
        projections=quantized,
        ignored=tuple(p for p in layout.projections if p.module not in schemes),
        caches=caches,
        shared_ranges=tuple(map(tuple, shared.values())),
        rounding=quant.rounding,
        both_ends=ends,
        untied=_untied(ends, schemes),
    )


def plain_fp8(layout: Layout, quant: Quant) -> Selection:
    """What most people would ship otherwise: `fp8_dynamic`, with no exception and no GPTQ."""
    plain = {"kv_cache": None, "ignore": (), "per_module": None, "rounding": "nearest"}
    return select(layout, quant.with_preset("fp8_dynamic", **plain))


def _untied(ends: Sequence[Projection], schemes: Mapping[str, Scheme]) -> dict[str, str]:
    quantized = {p.tensor for p in ends if p.module in schemes}
    plain = (p for p in ends if p.tensor in quantized and p.module not in schemes)
    return {p.tensor: f"{p.module}.weight" for p in plain}
