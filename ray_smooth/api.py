"""`smooth`, the whole job as a function."""

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ray_smooth.checkpoint.source import find_source
from ray_smooth.errors import SmoothError
from ray_smooth.settings.rules import SmoothQuantConfig
from ray_smooth.settings.schema import Settings, compose
from ray_smooth.settings.urls import is_url
from ray_smooth.utils.notes import collecting

if TYPE_CHECKING:
    from ray_smooth.pipeline import Shared
    from ray_smooth.report.summary import Result

StrPath = str | os.PathLike[str]


def smooth(
    model: StrPath,
    output_dir: StrPath,
    *,
    data: StrPath | Sequence[Any] | None = None,
    config: SmoothQuantConfig | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Result":
    """Smooth a checkpoint or a hub model on Ray, and write it to `output_dir`/model.

    `data` is a path as `data.path` takes it, or a list of texts or records.
    `settings` takes the command line's keys, as in `{"engine": "vllm", "data.samples": 64}`.
    It uses the Ray that this process is connected to, or else starts and ends its own.
    """
    overrides = {"model": model, "output_dir": output_dir, **(settings or {})}
    records = None
    if isinstance(data, str | os.PathLike):
        overrides["data.path"] = data
    elif data is not None:
        overrides["data.path"], records = None, _records(data)
    return run(compose(overrides, config), records=records)


def _records(data: object) -> Sequence[Any]:
    if not isinstance(data, Sequence) or isinstance(data, bytes):
        raise SmoothError(
            f"data must be a path, or a list of texts or records, not a {type(data).__name__}."
        )
    # Unlike Path.is_file, this is false for a text that is too long to be a name.
    if data and all(isinstance(x, str | os.PathLike) and os.path.isfile(x) for x in data):  # noqa: PTH113
        raise SmoothError("data lists files, and not texts. Give their folder, or a glob.")
    return data


def run(
    settings: Settings, shared: "Shared | None" = None, records: Sequence[Any] | None = None
) -> "Result":
    if settings.self_test:
        raise SmoothError("self_test=true is a command of its own: run ray-smooth self_test=true.")
    if not settings.model:
        raise SmoothError("Name a checkpoint folder or a Hugging Face id with model=.")
    if not settings.output_dir and settings.stage != "plan":
        raise SmoothError("Name a folder for the results with output_dir=.")
    with file_errors(), collecting() as notes:
        source = None
        if not is_url(settings.model):
            source = find_source(settings.model, settings.trust_remote_code)
            source.check_config()

        from ray_smooth import pipeline  # only now: torch and Ray take seconds to import

        return pipeline.run(settings, source, notes, shared, records)


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = f"The disk is full ({error}). Make room" if full else f"{error}. Mend that"
        raise SmoothError(
            f"{cause}, and run the same command again: finished work is saved."
        ) from error
