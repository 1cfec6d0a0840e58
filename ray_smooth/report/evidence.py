"""The summary's lines on the evaluation: how sure its figures are, and what they are owed to."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ray_smooth.evaluation.predictions import SMOOTHED
from ray_smooth.report.verdict import standing
from ray_smooth.utils.progress import size

_MORE = 1.1  # times the limit
_FORMATS = {"kl": ".3g", "perplexity": ".4g", "top1": ".1%"}
_NAMES = {"kl": "KL divergence", "perplexity": "perplexity", "top1": "top-1 agreement"}


def evidence(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if not (quality := summary.get("quality")):
        return
    target, quant = summary.get("target"), summary["settings"]["quant"]
    if target and quant["target_kl"]:
        yield "Target", _target(target, quant["target_kl"], quality["sequences"])
    elif target:
        yield "Limit", _limit(target, quant["max_size"])
    if "sequences" not in quality:
        sure = "as they were saved. Delete evaluation.json to get intervals"
    elif "intervals" in quality:
        sure = f"with 95% intervals from {quality['sequences']:,} sequences"
    else:
        sure = "from too little text for intervals"
    yield "Figures", f"{_figures(quality)}, {sure}"
    if unseen := quality.get("leaves_out"):
        yield "Not scored", f"these figures leave out {'; '.join(unseen)}"
    if assistant := quality.get("assistant"):
        yield "Assistant", f"{_figures(assistant)}, on its {assistant['tokens']:,} tokens alone"
    for other in summary.get("compared", ()):
        yield "Compared", _compared(quality[SMOOTHED]["kl"], other)
    if overflow := quality.get("overflow"):
        yield "Overflow", _overflow(overflow)
    if (blamed := summary.get("sensitivity")) and blamed["worst"]:
        share = sum(blamed["shares"][block] for block in blamed["worst"])
        worst = f"the worst {len(blamed['worst'])} of {len(blamed['shares']):,}"
        setting = blamed["setting"] + (" overwrite=true" if "gate" in summary else "")
        yield (
            "Blocks",
            f"{share:.0%} of the loss is from {worst}. To leave those unquantized, set {setting}",
        )


def figure(figures: Mapping[str, Any], variant: str, name: str) -> tuple[str, str]:
    """A figure as text, and its interval if it has one."""
    spec, ends = _FORMATS[name], figures.get("intervals", {}).get(variant, {}).get(name, ())
    return format(figures[variant][name], spec), " to ".join(format(end, spec) for end in ends)


def _figures(figures: Mapping[str, Any]) -> str:
    parts = []
    for name, label in _NAMES.items():
        value, interval = figure(figures, SMOOTHED, name)
        parts.append(f"{label} {value} ({interval})" if interval else f"{label} {value}")
    return ", ".join(parts)


def _target(target: Mapping[str, Any], kl: float, sequences: int) -> str:
    if not target["raised"]:
        return f"{kl:g} holds with no module raised"
    text = f"{kl:g} holds with more bits for {target['raised']:,} of the model's parts"
    if target["confirmed"]:
        return f"{text}, on {sequences:,} sequences that they were not chosen on"
    return (
        f"{text}. The first choice gave {target['first_kl']:.3g} on the held-out text, so that "
        "text has had a part in the choice. More evaluate.samples would make it surer"
    )


def _limit(target: Mapping[str, Any], limit: int) -> str:
    text = f"{size(limit)} leaves more bits for {target['raised']:,} of the model's parts"
    sizes, losses = zip(*target["curve"], strict=True)
    step = (_MORE - 1) * limit
    less, now, more = np.interp([limit - step, limit, limit + step], sizes, losses)
    if now:
        text += f". Another {size(step)} would remove about {1 - more / now:.0%} of the loss"
    if now and limit - step >= sizes[0]:
        text += f", and as much less would add about {less / now - 1:.0%}"
    return text


def _compared(kl: float, other: Mapping[str, Any]) -> str:
    name = other["name"] if other["name"].isprintable() else ascii(other["name"])
    interval, theirs = other["difference"], other[SMOOTHED]["kl"]
    text = f"the export loses {standing(kl, theirs, interval)} {name}"
    text += f", which takes {size(other['bytes'])} and has {_figures(other)}"
    return text + (
        f". The difference in KL is {interval[0]:+.2g} to {interval[1]:+.2g} (95% interval)"
        if interval
        else ""
    )


def _overflow(overflow: Mapping[str, Any]) -> str:
    if not overflow["share"]:
        return "no held-out token exceeds a static range"
    return (
        f"{100 * overflow['share']:.2g}% of the held-out tokens exceed the static range at the "
        f"average input, and {100 * overflow['worst_share']:.2g}% at the worst one, "
        f"{overflow['worst_tap']}"
    )
