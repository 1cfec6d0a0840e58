"""The comparison of a sweep's runs: sweep.json, sweep.html and a table for the terminal."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from ray_smooth.report.plan import align
from ray_smooth.utils.records import write_bytes, write_record

Run = dict[str, Any]

# What a measure is taken on, which must be the same in every run, and else why it ranks none.
_BASES = {
    "kl": ("text", "The runs were scored on different text, so none wins. Set evaluate.path."),
    "mean_loss": (
        "skipped",
        "The runs' losses are of different sites, so none wins. Turn evaluation on.",
    ),
}
_COLUMNS = {
    "kl": "KL",
    "kl_interval": "95% interval",
    "unsmoothed_kl": "unsmoothed KL",
    "perplexity": "perplexity",
    "top1": "top-1",
    "mean_loss": "mean loss",
    "seconds": "seconds",
}


def finished(
    name: str, overrides: Sequence[str], summary: Mapping[str, Any], export_command: str
) -> Run:
    """A run's `command` serves its export, or else makes one."""
    quality = summary.get("quality", {})
    return {
        "folder": name,
        "overrides": overrides,
        **quality.get("smoothed", {}),
        "kl_interval": quality.get("intervals", {}).get("smoothed", {}).get("kl"),
        "unsmoothed_kl": quality.get("quantized", {}).get("kl"),
        "mean_loss": summary.get("sites", {}).get("mean_loss"),
        "text": quality.get("digest"),
        "skipped": summary.get("sites", {}).get("skipped"),
        "command": summary.get("serving", {}).get("command", export_command),
        "calibrated": not summary.get("calibration", {}).get("reused", True),
        "seconds": round(sum(stage["seconds"] for stage in summary.get("stages", {}).values()), 2),
    }


def failed(name: str, overrides: Sequence[str], error: str) -> Run:
    return {"folder": name, "overrides": overrides, "error": error}


def ranked(runs: Sequence[Run]) -> tuple[str | None, list[Run], str]:
    """By KL divergence if every finished run has one, or else by the search's mean loss.

    Returns the measure, the runs, and why their figures cannot be compared if that is so.
    """
    done, lost = ([run for run in runs if ("error" in run) == side] for side in (False, True))
    for measure, (basis, reason) in _BASES.items():
        if done and all(run.get(measure) is not None for run in done):
            if len({run[basis] for run in done}) > 1:
                return None, done + lost, reason
            return measure, sorted(done, key=itemgetter(measure)) + lost, ""
    return None, done + lost, ""


def save_record(root: Path, runs: Sequence[Run]) -> None:
    measure, runs, _ = ranked(runs)
    write_record(root / "sweep.json", {"ranked_by": measure, "runs": runs})


def save_page(root: Path, runs: Sequence[Run]) -> str:
    """Write sweep.html, and return the same table for the terminal."""
    from ray_smooth.report import plots
    from ray_smooth.report.html import page

    measure, runs, warning = ranked(runs)
    label = {"kl": "KL divergence", "mean_loss": "mean loss of the search", None: ""}[measure]
    header = "run", *_COLUMNS.values()
    names = [" ".join(run["overrides"]) or run["folder"] for run in runs]
    rows = [
        (name, *(_cell(run.get(key)) for key in _COLUMNS))
        for name, run in zip(names, runs, strict=True)
        if "error" not in run
    ]
    winner = runs[0]["command"] if measure else ""
    failures = [
        (name, run["error"]) for name, run in zip(names, runs, strict=True) if "error" in run
    ]
    plot = None
    if measure:
        baselines = {run["unsmoothed_kl"] for run in runs[: len(rows)]}
        values = {name: run[measure] for name, run in zip(names[: len(rows)], runs, strict=False)}
        plot = plots.bars(values, label, baselines.pop() if len(baselines) == 1 else None)
    path = root / "sweep.html"
    content = page(
        "sweep.html",
        label=label,
        warning=warning,
        plot=plot,
        header=header,
        rows=rows,
        failures=failures,
        winner=winner,
    )
    write_bytes(path, content)
    lines = [f"Runs by {label}, best first:" if measure else "Runs:", *align([header, *rows])]
    lines += [f"  FAILED {name}: {error.partition(chr(10))[0]}" for name, error in failures]
    lines += [warning, f"Comparison: {path}", winner and f"Winner:     {winner}"]
    return "\n".join(filter(None, lines))


def _cell(value: float | list[float] | None) -> str:
    if isinstance(value, list):
        return " to ".join(map(_cell, value))
    return "-" if value is None else f"{value:.4g}"
