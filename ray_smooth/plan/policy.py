"""The user's rules decide which sites run, in which order and how strongly."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from ray_smooth.errors import SmoothError, nearest
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.patterns import Patterns
from ray_smooth.plan.site import APPLIERS, Layer, Site, Skipped, Slice, Tap
from ray_smooth.settings.rules import Alpha, SmoothQuantConfig
from ray_smooth.utils.grouping import lists_by_key
from ray_smooth.utils.notes import note

_SPARED = "the source has the export's format here, and a fold would round it again"


@dataclass(frozen=True)
class PlannedSite:
    """A site that will be smoothed."""

    site: Site
    alpha: float | None  # None leaves it to the search
    applier_rule: str
    alpha_rule: str

    @property
    def shown_alpha(self) -> float | str:
        return "auto" if self.alpha is None else self.alpha


@dataclass(frozen=True)
class Plan:
    taps: tuple[Tap, ...]
    applied: tuple[PlannedSite, ...]  # in the order in which they apply
    skipped: tuple[Skipped, ...]

    def by_layer(self) -> dict[Layer, list[PlannedSite]]:
        return by_layer(self.applied)

    def record(self) -> dict[str, Any]:
        """The content of plan.json."""
        applied = [
            {
                "site": planned.site.name,
                "applier": planned.site.applier,
                "applier_rule": planned.applier_rule,
                "alpha": planned.shown_alpha,
                "alpha_rule": planned.alpha_rule,
                "divided": [part.tensor for part in planned.site.sources],
                "multiplied": [part.tensor for part in planned.site.sinks],
                "taps": planned.site.taps,
            }
            for planned in self.applied
        ]
        skipped = [{"site": s.name, "applier": s.applier, "reason": s.reason} for s in self.skipped]
        return {"applied": applied, "skipped": skipped}


def by_layer(applied: Iterable[PlannedSite]) -> dict[Layer, list[PlannedSite]]:
    return lists_by_key((planned.site.layer, planned) for planned in applied)


def make_plan(
    layout: Layout,
    rules: SmoothQuantConfig,
    *,
    groups: Collection[str],
    kv_cache: bool,
    saved_taps: Collection[str] | None = None,
    given_scales: Collection[str] = (),
    exports: bool = False,
    spared: Collection[str] = (),
) -> Plan:
    """Apply the rules. `groups` are the kinds of tap to hook; `saved_taps` limits them further.

    The sites in `given_scales` need no statistics. A job that `exports` has work even if the
    model has no exact fold. The `spared` tensors are folded only where a rule asks for it.
    """
    policy = _Policy(layout, rules, kv_cache)
    policy.check()
    unobserved = {}
    for tap in layout.taps:
        if saved_taps is not None and tap.name not in saved_taps:
            unobserved[tap.name] = "the saved statistics lack its tap"
        elif tap.group not in groups:
            unobserved[tap.name] = f"calibrate.{tap.group} is off"
        elif reason := policy.why_unobserved(tap):
            unobserved[tap.name] = reason

    ranked: dict[Layer, list[tuple[int, PlannedSite]]] = {}
    skipped = []
    for site in layout.sites:
        if isinstance(site, Skipped):
            skipped.append(site)
            continue
        choice = policy.choose(site)
        if isinstance(choice, tuple) and any(part.tensor in spared for part in site.slices):
            asked = rules.include or site.name in given_scales or choice[1].alpha is not None
            choice = choice if asked or choice[1].applier_rule != "default" else _SPARED
        needed = () if site.name in given_scales else site.taps
        missing = [unobserved[tap] for tap in needed if tap in unobserved]
        if isinstance(choice, str) or missing:
            reason = choice if isinstance(choice, str) else f"no statistics: {missing[0]}"
            skipped.append(Skipped(site.name, site.applier, site.layer, reason))
        else:
            ranked.setdefault(site.layer, []).append(choice)
    applied = [
        planned for layer in ranked.values() for _, planned in sorted(layer, key=lambda c: c[0])
    ]
    if not applied:
        counts = Counter((site.applier, site.reason) for site in skipped)
        reasons = "".join(f"\n  {n} x {applier}: {why}" for (applier, why), n in counts.items())
        is_spared = exports and any(site.reason == _SPARED for site in skipped)
        if any(isinstance(site, Site) for site in layout.sites) and not is_spared:
            raise SmoothError(f"These settings leave no site to smooth. Skipped:{reasons}")
        if not exports:
            raise SmoothError(
                "ray-smooth knows no exact fold in this model, so there is no site to smooth, and "
                f"the job makes no export. Skipped:{reasons}"
            )
        if not is_spared:
            note("ray-smooth knows no exact fold in this model, so it only rounds it.")
    # An indexer's taps are wide, and serve only an applier that is off by default.
    used = {tap for planned in applied for tap in planned.site.taps}
    unused = {tap.name for tap in layout.taps if tap.role == "output"} - used
    left_out = unobserved.keys() | unused
    taps = tuple(tap for tap in layout.taps if tap.name not in left_out)
    return Plan(taps, tuple(applied), tuple(skipped))


class _Policy:
    def __init__(self, layout: Layout, rules: SmoothQuantConfig, kv_cache: bool) -> None:
        self.rules, self.kv_cache = rules, kv_cache
        self.patterns = Patterns(layout)
        self.sinks = _modules(p for s in layout.sites if isinstance(s, Site) for p in s.sinks)
        self.appliers = list(dict.fromkeys([*APPLIERS, *(site.applier for site in layout.sites)]))

    def check(self) -> None:
        """Refuse unknown appliers and patterns that match nothing."""
        for field, name in self.rules._named_appliers():
            if name not in self.appliers:
                raise SmoothError(
                    f"smooth.{field} names the unknown applier {name!r}. "
                    f"Nearest: {nearest(name, self.appliers)}. All: {', '.join(self.appliers)}."
                )
        unmatched = {p: self.patterns.why_unmatched(p) for _, p in self.rules._patterns()}
        problems = [
            f"smooth.{f}: {unmatched[p]}" for f, p in self.rules._patterns() if unmatched[p]
        ]
        if problems and self.rules.unmatched == "error":
            hint = "For a config that several models share, set smooth.unmatched=warn."
            raise SmoothError("\n".join([*problems, hint]))
        selectors = [("include", pattern) for pattern in self.rules.include or ()]
        selectors += [("per_module", rule.match) for rule in self.rules.per_module]
        note(*problems)
        for field, pattern in selectors:
            if not unmatched[pattern] and not self.patterns.first((pattern,), self.sinks):
                note(f"smooth.{field}: {pattern!r} covers no sink, so it selects no site.")

    def why_unobserved(self, tap: Tap) -> str | None:
        rules, first = self.rules, self.patterns.first
        if tap.expert is not None and tap.layer.experts and tap.layer.experts.biased:
            return "no fold and no export reads it"
        if pattern := first(rules.observe_exclude, tap.readers):
            return f"observe_exclude has {pattern!r}"
        if rules.observe_include is not None and not first(rules.observe_include, tap.readers):
            return "outside observe_include"
        return None

    def choose(self, site: Site) -> tuple[int, PlannedSite] | str:
        """The site's place in its layer's order and its step, or why it is skipped."""
        rules, first = self.rules, self.patterns.first
        sinks = _modules(site.sinks)
        if pattern := first(rules.exclude, _modules(site.slices)):
            return f"exclude has {pattern!r}"
        if rules.include is not None and not first(rules.include, sinks):
            return "outside include"

        alpha, alpha_rule = _alpha_for(rules.alpha, site.applier), "alpha"
        listed, rule = None, "default"
        for entry in rules.per_module:
            if first((entry.match,), sinks):
                source = f"per_module[{entry.match!r}]"
                if entry.appliers is not None:
                    listed, rule = entry.appliers, source
                if (value := _alpha_for(entry.alpha, site.applier)) is not None:
                    alpha, alpha_rule = value, source

        if listed is not None:
            if site.applier not in listed:
                return f"not listed in {rule}"
        elif site.applier in rules.skip_appliers:
            return "listed in skip_appliers"
        elif rules.only_appliers is not None:
            if site.applier not in rules.only_appliers:
                return "not listed in only_appliers"
            rule = "only_appliers"
        elif site.applier == "index_qk":
            return "it helps little, since vLLM scales each of the indexer's keys by itself"
        elif site.kind == "logits" and not self.kv_cache:
            return "it helps only a quantized KV cache, and the scheme has none"
        pinned = alpha if isinstance(alpha, float) else None
        return (listed or self.appliers).index(site.applier), PlannedSite(
            site, pinned, rule, alpha_rule
        )


def _modules(parts: Iterable[Slice]) -> tuple[str, ...]:
    return tuple(module for part in parts for module in part.modules)


def _alpha_for(alpha: Alpha | None, applier: str) -> float | str | None:
    return alpha.get(applier) if isinstance(alpha, dict) else alpha
