"""A plan as a table for people and as plan.json."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from ray_smooth.corpus.load import Description
from ray_smooth.export.selection import Selection
from ray_smooth.plan.names import in_any_layer
from ray_smooth.plan.policy import Plan
from ray_smooth.plan.site import Layer, Site, Skipped
from ray_smooth.utils.grouping import lists_by_key


def plan_table(plan: Plan) -> str:
    applied = _rows(
        (s.site, (s.applier_rule, str(s.shown_alpha), s.alpha_rule)) for s in plan.applied
    )
    lines = [f"{len(plan.applied)} sites to smooth:"]
    lines += align([("site", "count", "layers", "chosen by", "alpha", "alpha set by"), *applied])
    if plan.skipped:
        lines += ["", f"{len(plan.skipped)} skipped:"]
        lines += align([("site", "count", "layers", "reason"), *skipped_rows(plan)])
    return "\n".join(lines)


def data_lines(text: Description) -> str:
    rows = [
        ("cut", f"{text.cut:.0%} of the sequences are only a part of their text"),
        ("repeated", f"{text.repeated:.0%} of the tokens repeat an earlier sequence"),
        ("one starts", repr(text.start)),  # as a literal, so that it cannot steer a terminal
    ]
    if text.with_pictures:
        rows.append(("pictures", f"{text.with_pictures:,} of the sequences have some"))
    if text.to_write:
        rows.append(
            ("own text", f"the model writes on {text.to_write:,} sequences, and may end them early")
        )
    return "\n".join(["The calibration text:", *(f"  {label:<13}{line}" for label, line in rows)])


def skipped_rows(plan: Plan) -> list[tuple[str, ...]]:
    return _rows((site, (site.reason,)) for site in plan.skipped)


def scheme_rows(selection: Selection) -> list[tuple[str, ...]]:
    """Each linear layer's scheme and rounding."""
    fates = dict.fromkeys(selection.ignored, ("unquantized", ""))
    for p in selection.projections:
        rounding = "GPTQ" if selection.compensates(p) else "nearest"
        fates[p] = str(selection.schemes[p.module]), rounding
    return sorted(_by_fate((p.module, p.layer, fate) for p, fate in fates.items()))


def _rows(sites: Iterable[tuple[Site | Skipped, tuple[str, ...]]]) -> list[tuple[str, ...]]:
    return _by_fate((site.name, site.layer, fate) for site, fate in sites)


def _by_fate(parts: Iterable[tuple[str, Layer, tuple[str, ...]]]) -> list[tuple[str, ...]]:
    """One row for all the layers in which a site or a module has the same fate."""
    layers = lists_by_key(
        ((in_any_layer(n, layer), *fate), layer.index) for n, layer, fate in parts
    )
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
