"""`smooth`, the whole job as a function."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ray_smooth.checkpoint.source import find_source
from ray_smooth.config import Settings, compose
from ray_smooth.errors import SmoothError
from ray_smooth.rules import SmoothQuantConfig

if TYPE_CHECKING:
    from ray_smooth.report.summary import Result

StrPath = str | os.PathLike[str]


def smooth(
    model: StrPath,
    output_dir: StrPath,
    *,
    data: StrPath | None = None,
    config: SmoothQuantConfig | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Result":
    """Smooth a checkpoint or a hub model on Ray, and write it to `output_dir`/model.

    `settings` takes the command line's keys, as in `{"engine": "vllm", "data.samples": 64}`.
    It uses the Ray that this process is connected to, or else starts and ends its own.
    """
    overrides = {"model": model, "output_dir": output_dir, **(settings or {})}
    if data is not None:
        overrides["data.path"] = data
    return run(compose(overrides, config))


def run(settings: Settings) -> "Result":
    if not settings.model:
        raise SmoothError("Name a checkpoint folder or a Hugging Face id with model=.")
    if not settings.output_dir and settings.stage != "plan":
        raise SmoothError("Name a folder for the results with output_dir=.")
    source = find_source(settings.model)
    source.check_config()

    from ray_smooth import pipeline  # only now: torch and Ray take seconds to import

    try:
        return pipeline.run(settings, source)
    except OSError as error:
        raise SmoothError(
            f"{error}. Finished stages are saved: mend that, and run the same command again."
        ) from error
