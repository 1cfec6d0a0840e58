"""The report and the summary as an upload has them: without the user's text and local paths."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from ray_smooth.export.servable import loader_warnings
from ray_smooth.plan.configs import language_config
from ray_smooth.report.commands import with_commands
from ray_smooth.report.finished import FinishedRun
from ray_smooth.run.job import Job
from ray_smooth.settings.urls import is_url
from ray_smooth.utils.records import record_text

_PATHS = (
    *("model", "output_dir", "upload_to", "stats", "scales"),
    *("data.path", "evaluate.path", "smooth.architecture"),
)


def public_pages(run: FinishedRun, summary: Mapping[str, Any]) -> dict[str, bytes]:
    """Each page's content, by its name."""
    public, pages = public_summary(run, summary), {}
    if "report" in summary["paths"]:
        from ray_smooth.report.page import report  # matplotlib takes a second to import

        pages[run.output.report.name] = report(run, public, local=False)
    return pages | {run.output.summary.name: record_text(public).encode()}


def public_summary(run: FinishedRun, summary: Mapping[str, Any]) -> dict[str, Any]:
    job, selection = run.job, run.target.selection
    public = copy.deepcopy({key: one for key, one in summary.items() if key != "left_out"})
    settings = public["settings"]
    for holder, name in _paths_in(settings):
        is_remote = is_url(holder[name]) and not holder[name].startswith("file:")
        if holder[name] and not is_remote and not (name == "model" and job.source.repo):
            holder[name] = PurePath(holder[name]).name
    settings["cluster"]["address"] = None
    # Other notes may name files, or a record's keys.
    public["notes"] = loader_warnings(selection, language_config(job.config))
    public["paths"] = {key: PurePath(path).name for key, path in public["paths"].items()}
    for part in filter(None, map(public.get, ("quality", "whole_model"))):
        part["text"] = PurePath(part["text"]).name
    names = _rivals_names(job)
    settings["evaluate"]["compare"] = list(names.values())
    for other in public.get("compared", ()):
        other["name"] = names[other["name"]]
    if "serving" in public:
        public["serving"] = with_commands(job, selection, Path("quantized"))
    public.get("served", {}).pop("generations", None)
    return public


def without_folders(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For a card, which strangers may read: even a URL keeps only its last part."""
    found = copy.deepcopy(dict(settings))
    for holder, name in _paths_in(found):
        if is_url(holder[name]):
            holder[name] = PurePath(holder[name]).name
    return found


def _paths_in(settings: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for section, _, name in (key.rpartition(".") for key in _PATHS):
        yield settings[section] if section else settings, name


def _rivals_names(job: Job) -> dict[str, str]:
    """Folders of one name get numbers."""
    on_hub = {rival.name for rival in job.rivals if rival.source.repo}
    names = {
        one: one if one in on_hub else PurePath(one).name for one in job.settings.evaluate.compare
    }
    counts = Counter(names.values())
    return {
        given: name if counts[name] == 1 else f"{name}-{number}"
        for number, (given, name) in enumerate(names.items(), 1)
    }
