"""A plan as a table for people and as plan.json."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from ray_smooth.plan.policy import Plan, Step
from ray_smooth.plan.site import Site, Unfit


def plan_record(plan: Plan) -> dict[str, Any]:
    applied = [
        {
            "site": step.site.name,
            "applier": step.site.applier,
            "applier_rule": step.applier_rule,
            "alpha": _alpha(step),
            "alpha_rule": step.alpha_rule,
            "divided": [part.tensor for part in step.site.sources],
            "multiplied": [part.tensor for part in step.site.sinks],
            "taps": step.site.taps,
        }
        for step in plan.steps
    ]
    skipped = [{"site": s.name, "applier": s.applier, "reason": s.reason} for s in plan.skipped]
    return {"applied": applied, "skipped": skipped}


def plan_table(plan: Plan) -> str:
    applied = _rows((s.site, (s.applier_rule, str(_alpha(s)), s.alpha_rule)) for s in plan.steps)
    lines = [f"{len(plan.steps)} sites to smooth:"]
    lines += align([("site", "count", "layers", "chosen by", "alpha", "alpha set by"), *applied])
    if plan.skipped:
        lines += ["", f"{len(plan.skipped)} skipped:"]
        lines += align([("site", "count", "layers", "reason"), *skipped_rows(plan)])
    return "\n".join(lines)


def skipped_rows(plan: Plan) -> list[tuple[str, ...]]:
    return _rows((site, (site.reason,)) for site in plan.skipped)


def _alpha(step: Step) -> float | str:
    return "auto" if step.alpha is None else step.alpha


def _rows(sites: Iterable[tuple[Site | Unfit, tuple[str, ...]]]) -> list[tuple[str, ...]]:
    """One row for all the layers in which a site has the same fate."""
    layers: dict[tuple[str, ...], list[int]] = {}
    for site, fate in sites:
        stack = site.layer.name.rpartition(".")[0]
        name = f"{stack}.*{site.name.removeprefix(site.layer.name)}"
        name = re.sub(r"\.experts\.\d+", ".experts.*", name)
        layers.setdefault((name, *fate), []).append(site.layer.index)
    return [
        (name, str(len(indices)), _ranges(sorted(set(indices))), *fate)
        for (name, *fate), indices in layers.items()
    ]


def _ranges(indices: Sequence[int]) -> str:
    parts = []
    for _, pairs in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        run = [index for _, index in pairs]
        parts.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ",".join(parts)


def align(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
