"""The output folder: the paths of what is saved in it, and its lock."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from ray_smooth.checkpoint.source import INDEX, SINGLE
from ray_smooth.corpus.clock import Clock
from ray_smooth.errors import SmoothError
from ray_smooth.export import levels
from ray_smooth.plan.policy import Plan
from ray_smooth.run.folders import ResultFolder
from ray_smooth.run.journal import Journal, discard
from ray_smooth.run.ownership import foreign, is_unedited, refuse_foreign, with_checksum
from ray_smooth.smoothing.results import CANDIDATES, SCALES, WINNERS
from ray_smooth.stats.store import FILES, MANIFEST, TEXT
from ray_smooth.utils.records import atomic, digest, remove_temporaries, saved_record, write_record

Inputs = Mapping[str, Any]

_SHARDS = ("model*.safetensors", INDEX)
_USUAL_SHARDS = (SINGLE, "model-[0-9]*-of-*[0-9].safetensors", INDEX)


class _Started(BaseModel):
    time: str


class _Plan(BaseModel):
    applied: list[Any]
    skipped: list[Any]


class Output:
    def __init__(self, output_dir: str | Path, model: Path | None = None) -> None:
        _refuse_url(str(output_dir))
        self.root = root = Path(output_dir).expanduser().resolve()
        self.model = ResultFolder(root / "model", root / "gate.json", _SHARDS, _USUAL_SHARDS)
        self.quantized = ResultFolder(
            root / "quantized", root / "export.json", _SHARDS, _USUAL_SHARDS
        )
        self.rotated = ResultFolder(
            root / "rotated", root / "rotation.json", _SHARDS, _USUAL_SHARDS
        )
        self.stats = ResultFolder(root / "stats", root / "stats" / MANIFEST, FILES, FILES)
        self.levels = ResultFolder(root / "levels", root / "levels" / levels.RECORD, levels.FILES)
        self.raised = ResultFolder(root / "raised", root / "raised" / levels.RECORD, levels.FILES)
        self.staging, self.converted = root / ".unverified", root / ".converted"
        self.scales, self.winners = root / SCALES, root / WINNERS
        self.candidates = root / CANDIDATES
        self.plan, self.evaluation = root / "plan.json", root / "evaluation.json"
        self.summary, self.report = root / "summary.json", root / "report.html"
        self.served, self.target = root / "served.json", root / "target.json"
        self.sensitivity, self.generated = root / "sensitivity.json", root / "generated.json"
        self.compared = root / "compared.json"
        self.downloads, self.uploads = root / ".downloads", root / ".uploads"
        self.architecture, self.unrotated = root / "architecture.py", root / "unrotated"
        self._started = root / ".started.json"
        self._results: tuple[ResultFolder, ...] = (
            self.model,
            self.quantized,
            self.stats,
            self.levels,
            self.rotated,
        )
        self._results += (self.raised,)
        self._lock = FileLock(root / ".lock")
        ours = (*(result.folder for result in self._results), self.staging, self.converted)
        ours += (self.unrotated,)
        if model and (
            root.is_relative_to(model) or any(model.is_relative_to(p.resolve()) for p in ours)
        ):
            raise SmoothError(
                f"output_dir={output_dir} overlaps the model in {model}. Choose another."
            )
        in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
        if in_job and "runtime_resources" in root.parts:
            raise SmoothError(
                f"output_dir={output_dir} lies in the job's working folder, which Ray deletes. "
                "Give an absolute path on storage that all nodes share."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock = self._lock.acquire(timeout=0)
        except Timeout:
            raise SmoothError(
                f"Another run is writing to {self.root}. Wait for it to end."
            ) from None
        except OSError as error:
            raise SmoothError(
                f"Cannot write to output_dir={self.root}: {error.strerror}."
            ) from None
        with lock:
            for result in self._results:
                result.recover()
            for folder in (self.root, self.uploads):
                remove_temporaries(folder)
            yield

    def refuse_foreign_folders(self) -> None:
        """Raise if a result's folder is the user's. Not even `overwrite` replaces such a folder."""
        for result in (self.model, self.quantized, self.stats):
            refuse_foreign_folder(result)

    def claim_unrotated(self) -> None:
        """Mark that folder as one whose results a run may replace. Raises if it is the user's."""
        mark = self.unrotated / ".twin"
        if not mark.exists() and any(self.unrotated.glob("*")):
            raise foreign(self.unrotated)
        self.unrotated.mkdir(exist_ok=True)
        mark.touch()

    def journal(self, stage: str, inputs: Inputs, *parts: str) -> Journal:
        return Journal(self.staging / stage, inputs, parts)

    def discard_journals(self, stages: Iterable[str]) -> None:
        """Remove what a kill left of these stages' work, after they had saved their results."""
        for stage in stages:
            discard(self.staging / stage)

    def clock(self) -> Clock:
        """The time at which the run in this folder first read its data."""
        if record := saved_record(self._started, _Started):
            return Clock(datetime.fromisoformat(record.time))
        for stats in (self.stats.folder, self.staging / "calibrate/stats"):
            if (stats / TEXT).is_file():  # calibration writes it first
                return Clock(datetime.fromtimestamp((stats / TEXT).stat().st_mtime))
        return Clock()

    def keep_clock(self, clock: Clock) -> None:
        if clock.was_read and not saved_record(self._started, _Started):
            write_record(self._started, {"time": clock.time.isoformat()})

    def staged_size(self) -> int:
        """The disk that unfinished work takes already."""
        return sum(path.lstat().st_blocks * 512 for path in self.staging.rglob("*"))

    def write_plan(self, plan: Plan) -> None:
        refuse_foreign([self.plan])
        record, saved = plan.record(), saved_record(self.plan, _Plan)
        if not saved or digest(saved.model_dump()) != digest(record):
            write_record(self.plan, record)

    def write_architecture(self, code: str | None) -> None:
        """Save what discovery found, if it ran. A file that the user has edited is an error."""
        if code is None:
            return
        if not is_unedited(self.architecture):
            raise SmoothError(
                f"{self.architecture} has been edited, or is not ray-smooth's, and this run would "
                "not use it. Name it in smooth.architecture, or move it."
            )
        with atomic(self.architecture) as temporary:
            temporary.write_text(with_checksum(code, self.architecture), "utf-8")

    def link_stats(self, shared: Path) -> None:
        """A sweep's run points at the statistics that it shares."""
        link = self.stats.folder
        if link.is_symlink():
            link.unlink()
        if not link.exists():
            link.symlink_to(os.path.relpath(shared, self.root))


def refuse_foreign_folder(result: ResultFolder) -> None:
    if result.folder.exists() and not result.record.is_file():
        raise foreign(result.folder)


def _refuse_url(output_dir: str) -> None:
    """Raise if `output_dir` is a URL, which a Path would turn into a local folder named s3:."""
    if re.match(r"\w[\w+.-]*://|(s3|gs|az|abfss?|hdfs|https?):/", output_dir):
        raise SmoothError(
            f"output_dir={output_dir} is a URL. Give a folder on storage that all nodes share, "
            "and name the URL in upload_to."
        )
