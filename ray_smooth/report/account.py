"""A run's summary in sentences, for the terminal and the report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ray_smooth.evaluation.predictions import NOISE
from ray_smooth.report.evidence import evidence
from ray_smooth.smoothing.limits import TRUSTED_TOKENS
from ray_smooth.utils.progress import size

_LOW_COVERAGE = 0.9
_LISTED = 20  # files. summary.json has them all


def account(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Labelled lines. The last are the evaluation's, and the command that serves an export."""
    lines, paths = [], summary["paths"]
    if "rotated" in paths:
        warning = "Adapters and draft models that were made for the original no longer fit."
        lines.append(("Rotation", f"the hidden states are in a new basis. {warning}"))
    if calibration := summary.get("calibration"):
        how = "reused" if calibration["reused"] else f"by {calibration['engine']}"
        tokens = f"{calibration['tokens']:,} tokens" if calibration["tokens"] else "imported"
        lines.append(("Statistics", f"{tokens}, {how}, in {paths['stats']}"))
    if experts := summary.get("experts"):
        lines += _coverage(experts)
    if sites := summary.get("sites"):
        lines += _sites(sites, paths["scales"])
    if "levels" in paths or len(summary["schemes"]) > 1:
        lines += [("Scheme", line) for line in scheme_lines(summary)]
    if (gate := summary.get("gate")) and gate["layers"]:
        worst = f"{gate['worst_error']:.1e} (limit {gate['tolerance']:.0e})"
        lines.append(("Gate", f"{gate['layers']} layers passed, with a worst error of {worst}"))
    if check := summary.get("whole_model"):
        error = f"{check['error']:.1e} (limit {check['limit']:.1e})"
        text = f"the whole model passed in {check['dtype']}, with an error of {error}"
        lines.append(("Check", f"{text}, on {check['tokens']:,} tokens"))
    if served := summary.get("served"):
        lines.append(("Served", _served(served)))
        lines.append(("Answers", _answers(served["answers"])))
    if "serving" in summary:
        lines += [("Size", _size(summary["size"])), ("Serving", serving_line(summary["serving"]))]
        lines.append(("Serving", sglang_line(summary["serving"]["sglang"])))
    lines += evidence(summary)
    if left_out := summary.get("left_out"):
        lines.append(("Left out", f"{_first_of(left_out)}, from the model's folder"))
    if reason := summary.get("no_export"):
        lines.append(("No export", reason))
    lines += [
        (key.title(), paths[key])
        for key in ("levels", "report", "quantized", "model")
        if key in paths
    ]
    if url := summary["settings"]["upload_to"]:
        lines.append(("Upload", url))
    if summary["settings"]["stage"] in ("calibrate", "search", "round"):
        lines.append(("Next", "run again without stage= to go on from here."))
    if "quality" in summary:
        lines.append(("Quality", gain_line(summary)))
    if serving := summary.get("serving"):
        servers = {"SGLang": serving["sglang"], "Serve": serving}
        lines += [(label, own["command"]) for label, own in servers.items() if "command" in own]
    return lines


def _first_of(names: Sequence[str]) -> str:
    more = f", and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(name if name.isprintable() else ascii(name) for name in names[:_LISTED]) + more


def serving_line(serving: Mapping[str, Any]) -> str:
    *smaller, largest = map(str, serving["tensor_parallel_sizes"])
    sizes = f"{', '.join(smaller)} or {largest}" if smaller else largest
    line = f"vLLM runs the export {_where(serving)}; at a tensor-parallel size of {sizes}"
    if not serving["weights_only"]:
        return line
    gpus = ", ".join(name.split()[0] for name in serving["gpus"])
    whose = f"for {gpus}" if gpus else "for rounded activations"
    return f"{line}. The evaluation's figures are {whose}"


def sglang_line(sglang: Mapping[str, Any]) -> str:
    if refusal := sglang.get("refusal"):
        return f"SGLang cannot serve it: {refusal}"
    return f"SGLang runs it {_where(sglang)}"


def _where(server: Mapping[str, Any]) -> str:
    labels = {"gpus": "on", "weights_only": "with finer activations on", "unsupported": "NOT on"}
    parts = (f"{label} {', '.join(server[key])}" for key, label in labels.items() if server[key])
    return "; ".join(parts)


def _served(served: Mapping[str, Any]) -> str:
    return (
        f"vLLM agrees with the evaluation on {served['tokens']:,} tokens: the export's "
        f"log-probabilities are {served['served_loss']:.3g} from the original's there, and "
        f"{served['expected_loss']:.3g} in the evaluation"
    )


def _answers(counts: Mapping[str, Any]) -> str:
    export, original = counts["smoothed"], counts["original"]
    return (
        f"of {counts['count']} long answers in vLLM, the export loops in {export['looping']} and "
        f"leaves {export['unended']} unended. The original loops in {original['looping']} and "
        f"leaves {original['unended']} unended"
    )


def scheme_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    for entry in summary["schemes"]:
        rounding = "with GPTQ" if entry["rounding"] == "gptq" else "to nearest"
        others = entry["modules"] - len(entry["ends"])
        parts = ([_modules(others)] if others else []) + [f"the {end}" for end in entry["ends"]]
        share = f"{entry['share']:.0%} of the linear weights"
        yield f"{' and '.join(parts)} ({share}) in {entry['scheme']}, rounded {rounding}"
    if unquantized := summary.get("target", {}).get("unquantized"):
        yield f"{_modules(unquantized)} left unquantized, where 16 bits remove the most loss"


def _modules(count: int) -> str:
    return "1 module" if count == 1 else f"{count:,} modules"


def _size(found: Mapping[str, float]) -> str:
    return (
        f"{size(found['bytes'])}, from {size(found['source_bytes'])}. A weight takes "
        f"{found['bits_per_linear_weight']:.2f} bits in the linear layers, and "
        f"{found['bits_per_weight']:.2f} over the whole model"
    )


def gain_line(summary: Mapping[str, Any]) -> str:
    quality = summary["quality"]
    before, after = quality["quantized"]["kl"], quality["smoothed"]["kl"]
    kinds = list(dict.fromkeys(kind for entry in summary["schemes"] for kind in entry["types"]))
    steps = {"rotated": "rotation", "scales": "smoothing", "levels": "rounding"}
    *first, last = (step for key, step in steps.items() if key in summary["paths"])
    work = f"{', '.join(first)} and {last}" if first else last
    change = f"the KL divergence of {'/'.join(kinds)} from {before:.3g} to {after:.3g}"
    if before > NOISE * after:
        text = f"{work} cut {change} ({before / max(after, 1e-12):.1f}x lower)"
    elif quality["worse"]:
        text = f"{work} made the model WORSE, and raised {change}"
    else:
        text = f"{work} gained nothing that this text can show: it moved {change}"
    text += f", on {quality['tokens']:,} held-out tokens."
    if quality["worse"]:
        text += " evaluate.require_gain=true would fail such a job."
    if "unrotated" in quality:
        text += f" With rotate=false it is {quality['unrotated']['kl']:.3g}."
    return text


def _coverage(experts: Mapping[str, int]) -> list[tuple[str, str]]:
    total, unreached = experts["total"], experts["total"] - experts["reached"]
    text = (
        f"{experts['reached']:,} of {total:,} saw tokens, and {experts['trusted']:,} saw "
        f"{TRUSTED_TOKENS} or more (the median saw {experts['median_tokens']:,})"
    )
    if experts["trusted"] >= _LOW_COVERAGE * total:
        return [("Experts", text)]
    warning = (
        f"expert coverage is low: {unreached:,} left unsmoothed, and "
        f"{experts['reached'] - experts['trusted']:,} smoothed only in part. Calibrate on more "
        "text, or on more kinds of it."
    )
    return [("Experts", text), ("Warning", warning)]


def _sites(sites: Mapping[str, int], path: str) -> list[tuple[str, str]]:
    text = f"{sites['smoothed']:,} sites smoothed, {sites['unchanged']:,} best left as they are"
    lines = [("Scales", f"{text}, {sites['skipped']:,} skipped, in {path}")]
    if sites["worse"]:
        lines.append(
            ("Warning", f"the fixed alpha makes {sites['worse']:,} sites worse than no smoothing.")
        )
    if not sites["smoothed"]:
        lines.append(("Warning", "no site gains from smoothing, so the weights stay as they are."))
    return lines
