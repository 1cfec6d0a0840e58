"""The export's model card. It comes from an upload's summary, so nothing in it is private."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard

from ray_smooth.checkpoint.small_files import is_licence
from ray_smooth.checkpoint.source import Source
from ray_smooth.evaluation.predictions import FP8, ORIGINAL, SMOOTHED
from ray_smooth.report.account import scheme_lines, serving_line, sglang_line
from ray_smooth.report.commands import job_command, with_commands
from ray_smooth.report.evidence import figure
from ray_smooth.report.finished import FinishedRun
from ray_smooth.report.public import public_summary, without_folders
from ray_smooth.run.ownership import CARD, is_unedited, with_checksum
from ray_smooth.settings.urls import is_hub
from ray_smooth.utils.records import write_bytes
from ray_smooth.utils.text import read_text

_CACHED = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})")
_FIGURES = ("kl", "perplexity", "top1")


def write_card(run: FinishedRun, summary: Mapping[str, Any]) -> None:
    """Unless the user has edited it. One that is up to date keeps its time."""
    path = run.output.quantized.folder / CARD
    text = with_checksum(_card(run, public_summary(run, summary)), path).encode("utf-8", "replace")
    if is_unedited(path) and not (path.exists() and path.read_bytes() == text):
        write_bytes(path, text)


def _card(run: FinishedRun, summary: Mapping[str, Any]) -> str:
    job, source = run.job, run.job.given
    metadata = _licence(source) | _base_model(source)
    metadata["tags"] = ["ray-smooth", "compressed-tensors"]
    settings = without_folders(summary["settings"])
    name = metadata.get("base_model", settings["model"])
    place = job.settings.upload_to if is_hub(job.settings.upload_to) else None
    serving = with_commands(job, run.target.selection, Path(place[5:] if place else "quantized"))
    commands = [one["command"] for one in (serving, serving["sglang"]) if "command" in one]
    parts = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {_code(name)}, quantized",
        summary["verdict"],
        "## Schemes",
        "\n".join(f"- {line}" for line in scheme_lines(summary)),
        *_figures(summary),
        "## Serving",
        *([_block("\n".join(commands))] if commands else []),
        " ".join(f"{line}." for line in (serving_line(serving), sglang_line(serving["sglang"]))),
        *summary["notes"],
        "## How it was made",
        f"With ray-smooth {summary['versions']['ray-smooth']}. The command includes what the job "
        "chose by itself, and leaves out each file's folder.",
        _block(job_command(settings | {"model": name})),
    ]
    return "\n\n".join(parts) + "\n"


def _figures(summary: Mapping[str, Any]) -> Iterator[str]:
    if not (quality := summary.get("quality")):
        return
    rows = {"The original": (quality, ORIGINAL), "This export": (quality, SMOOTHED)}
    if "assistant" in quality:
        rows["This export, on the assistant's tokens"] = quality["assistant"], SMOOTHED
    if FP8 in quality:
        rows["Plain `fp8_dynamic`"] = quality, FP8
    for other in summary.get("compared", ()):
        rows["Another export, " + _code(other["name"]).replace("|", "\\|")] = other, SMOOTHED
    lines = ["| model | KL divergence | perplexity | top-1 agreement |", "| --- " * 4 + "|"]
    for label, (figures, variant) in rows.items():
        cells = (figure(figures, variant, name) for name in _FIGURES)
        shown = (f"{x} ({ends})" if ends and variant != ORIGINAL else x for x, ends in cells)
        lines.append(f"| {label} | {' | '.join(shown)} |")
    yield "## Figures"
    yield f"On {quality['tokens']:,} tokens of {_code(quality['text'])}, with 95% intervals."
    yield "\n".join(lines)
    if unseen := quality["leaves_out"]:
        yield f"These figures leave out {'; '.join(unseen)}."


def _licence(source: Source) -> dict[str, Any]:
    """What the source's own card says of it."""
    with suppress(Exception):  # a card may be missing, or broken in any way
        text = "\n".join(line.rstrip() for line in read_text(source.folder / CARD).splitlines())
        data = ModelCard(text + "\n", ignore_metadata_errors=True).data.to_dict()
        found = {key: data[key] for key in ("license", "license_name") if data.get(key)}
        link = str(data.get("license_link"))
        is_public = link.startswith("https://") or ("/" not in link and is_licence(link))
        return found | ({"license_link": link} if is_public else {})
    return {}


def _base_model(source: Source) -> dict[str, Any]:
    """The hub takes only its own ids there, so a folder that is not from it has none."""
    cached = _CACHED.fullmatch("/".join(source.folder.parts[-3:]))
    if not (repo := source.repo or (cached and f"{cached[1]}/{cached[2]}")):
        return {}
    found = {"base_model": repo, "base_model_revision": source.folder.name}
    return found | {"base_model_relation": "quantized"}


def _code(text: str) -> str:
    text = text if text.isprintable() else ascii(text)
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _block(text: str) -> str:
    return f"{_fence(text, 3)}sh\n{text.replace(chr(13), ' ')}\n{_fence(text, 3)}"


def _fence(text: str, least: int) -> str:
    """More backticks than the text has in a row, so that nothing in it can end the code."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
