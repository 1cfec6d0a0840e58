"""Runs several sets of settings on one Ray, calibrating once, and ranks them."""

import logging
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ray_smooth import api, pipeline
from ray_smooth.errors import SmoothError
from ray_smooth.report import ranking
from ray_smooth.run.output import Output
from ray_smooth.run.ownership import refuse_foreign
from ray_smooth.settings import schema
from ray_smooth.settings.urls import refuse_credentials
from ray_smooth.utils.records import digest

log = logging.getLogger(__name__)

Point = tuple[Sequence[str], dict[str, Any]]  # a run's overrides, and its tree of settings

_NAME_LENGTH = 80


def sweep(points: Sequence[Point], flags: Sequence[str] = ()) -> tuple[str, int]:
    """Run each point, and return the table that ranks them and the number that failed.

    `flags` are the command's own, which the command for its winner needs too.
    """
    for _, tree in points:  # before any override is logged, or names a folder
        refuse_credentials(tree)
    roots = {tree["output_dir"] for _, tree in points}
    if len(roots) != 1 or not (given := roots.pop()):
        raise SmoothError("A sweep needs one output_dir=, under which each run gets a folder.")
    for _, tree in points:  # each model, so that the sweep's own files stay out of all of them
        output = Output(str(given), Path(str(tree["model"])).expanduser().resolve())
    common = set.intersection(*(set(overrides) for overrides, _ in points))
    runs = []
    with (
        api.file_errors(),
        output.locked(),
        pipeline.sharing(output.root / "calibration") as shared,
    ):
        refuse_foreign([output.root / "sweep.json", output.root / "sweep.html"])
        for number, (name, (overrides, tree)) in enumerate(_named(points, common).items(), 1):
            own = _shown([override for override in overrides if override not in common], tree)
            log.info("Run %d of %d: %s", number, len(points), " ".join(own))
            try:
                places = {"output_dir": str(output.root / name)}
                if tree["upload_to"]:
                    places["upload_to"] = f"{str(tree['upload_to']).rstrip('/')}/{name}"
                settings = schema.validate(tree | places)
                summary = api.run(settings, shared).summary
                command = _exporting([*flags, *_shown(overrides, tree)], places)
                runs.append(ranking.finished(name, own, summary, command))
            except Exception as error:  # it must not take the other runs with it
                known = isinstance(error, SmoothError)
                log.error("Error: %s", error, exc_info=not known)
                runs.append(ranking.failed(name, own, str(error)))
            ranking.save_record(output.root, runs)
        text = ranking.save_page(output.root, runs)
    return text, sum("error" in run for run in runs)


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def _shown(overrides: Sequence[str], tree: Mapping[str, Any]) -> list[str]:
    """The overrides as a log or a file may hold them: without vLLM's arguments, if any is text."""
    arguments = tree["engine"]["vllm_args"]
    if schema.hidden(arguments) == arguments:
        return list(overrides)
    keys = {one: _key(one) for one in overrides}
    return [f"{key}={schema.HIDDEN}" if "vllm_args" in one else one for one, key in keys.items()]


def _exporting(overrides: Sequence[str], places: Mapping[str, str]) -> str:
    """The command that takes one run of the sweep on to an export."""
    own = {**places, "export": "true"}
    replaced = {*own, "stage"}
    kept = [one for one in overrides if _key(one) not in replaced and schema.HIDDEN not in one]
    return shlex.join(["ray-smooth", *kept, *(f"{key}={value}" for key, value in own.items())])


def _named(points: Sequence[Point], common: set[str]) -> Mapping[str, Point]:
    """Name each run's folder after the settings that vary, so a longer sweep finds it again."""
    own = [
        [override for override in overrides if override not in common] for overrides, _ in points
    ]
    shown = [_shown(some, tree) for some, (_, tree) in zip(own, points, strict=True)]
    names = [re.sub(r"[^\w.]+", "-", "_".join(some)).strip("-.") or "run" for some in shown]
    counts = Counter(name.lower() for name in names)
    return {
        name
        if counts[name.lower()] == 1 and len(name) <= _NAME_LENGTH
        else f"{name[:_NAME_LENGTH]}-{digest(some)[:8]}": point
        for name, some, point in zip(names, own, points, strict=True)
    }
