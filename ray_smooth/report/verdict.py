"""What the export is worth, in plain words: its loss, its size, and what serves it."""

from collections.abc import Mapping
from typing import Any

from ray_smooth.evaluation.predictions import FP8, NOISE, SMOOTHED
from ray_smooth.utils.progress import size


def verdict(summary: Mapping[str, Any]) -> str | None:
    """None for a run that has neither figures nor an export."""
    quality, sentences = summary.get("quality"), []
    subject = "The export" if "size" in summary else "The quantized model"
    if quality:
        own = quality[SMOOTHED]
        sentences.append(
            f"{subject} picks the original's likeliest token {own['top1']:.1%} of the time, with a "
            f"KL divergence of {own['kl']:.3g}."
        )
        if FP8 in quality:
            theirs = quality[FP8]["kl"]
            how = standing(own["kl"], theirs, quality["against_fp8"])
            sentences.append(
                f"It loses {how} plain fp8_dynamic, which has {theirs:.3g} on the same text."
            )
    elif "size" in summary:
        sentences.append("The export has not been evaluated, so its loss is unknown.")
    if found := summary.get("size"):
        share = found["bytes"] / found["source_bytes"]
        sentences.append(f"It takes {size(found['bytes'])}, {share:.0%} of the original.")
        sentences.append(_servers(summary["serving"]))
    return " ".join(sentences) or None


def standing(ours: float, theirs: float, interval: list[float] | None) -> str:
    """The words before another model's name. `interval` is that of the paired difference."""
    if interval and interval[0] <= 0 <= interval[1]:
        return "neither clearly more nor clearly less than"
    if max(ours, theirs) <= NOISE * min(ours, theirs):
        return "about as much as"
    if ours < theirs:
        return f"{1 - ours / theirs:.0%} less than"
    return f"{ours / max(theirs, 1e-12):.1f} times as much as"


def _servers(serving: Mapping[str, Any]) -> str:
    runs = [name.split()[0] for name in (*serving["gpus"], *serving["weights_only"])]
    if not runs or "command" not in serving:
        return "vLLM does not serve it on a GPU by itself."
    gpus = " and ".join(filter(None, [", ".join(runs[:-1]), runs[-1]]))
    sglang = serving["sglang"]
    also = ", and SGLang serves it too" if sglang.get("gpus") or sglang.get("weights_only") else ""
    return f"vLLM serves it on {gpus}{also}."
