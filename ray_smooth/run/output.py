"""The output folder: what is saved in it, for which inputs, and how a result is published."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ray_smooth.errors import SmoothError
from ray_smooth.plan.policy import Plan
from ray_smooth.run.journal import Journal
from ray_smooth.search.results import SCALES, WINNERS
from ray_smooth.stats.store import MANIFEST
from ray_smooth.utils.records import read_record, write_record

Inputs = Mapping[str, Any]


@dataclass(frozen=True)
class ResultFolder:
    """A folder that appears whole, and the record of what it was made from."""

    folder: Path
    record: Path

    def holds(self, inputs: Inputs) -> bool:
        return self.folder.exists() and not self.conflict(inputs)

    def conflict(self, inputs: Inputs) -> str | None:
        """Why the folder is not the one that these inputs give."""
        if self.folder.exists() and (changed := differences(saved_inputs(self.record), inputs)):
            return f"{self.folder} holds a finished model of other settings ({changed})."
        return None

    def publish(self, staged: Path, record: dict[str, Any] | None = None) -> None:
        """An earlier result goes only once its replacement is in place."""
        earlier = self._earlier
        if self.folder.is_symlink():
            self.folder.unlink()
        if self.folder.exists():
            earlier.mkdir()
            shutil.copyfile(self.record, earlier / self.record.name)
            self.folder.rename(earlier / self.folder.name)
        if record is not None:
            write_record(self.record, record)
        staged.rename(self.folder)
        self.recover()

    def recover(self) -> None:
        """Finish or undo a `publish` that was cut short."""
        folder, record = (self._earlier / path.name for path in (self.folder, self.record))
        if folder.exists() and not self.folder.exists():
            if self.record.parent != self.folder:
                shutil.copyfile(record, self.record)
            folder.rename(self.folder)
        if self._earlier.exists():
            shutil.rmtree(self._earlier)

    @property
    def _earlier(self) -> Path:
        return self.folder.with_name(f".replaced-{self.folder.name}")


class Output:
    def __init__(self, output_dir: str | Path, model: Path) -> None:
        self.root = root = Path(output_dir).expanduser().resolve()
        self.model = ResultFolder(root / "model", root / "gate.json")
        self.quantized = ResultFolder(root / "quantized", root / "export.json")
        self.stats = ResultFolder(root / "stats", root / "stats" / MANIFEST)
        self.staging, self.converted = root / ".unverified", root / ".converted"
        self.scales, self.winners = root / SCALES, root / WINNERS
        self.plan, self.evaluation = root / "plan.json", root / "evaluation.json"
        self.summary, self.report = root / "summary.json", root / "report.html"
        self._results = self.model, self.quantized, self.stats
        self._lock = FileLock(root / ".lock")
        ours = (*(result.folder for result in self._results), self.staging, self.converted)
        if root.is_relative_to(model) or any(model.is_relative_to(p.resolve()) for p in ours):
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
            yield

    def refuse_foreign_folders(self) -> None:
        """Not even `overwrite` removes what ray-smooth did not write."""
        for result in self._results:
            if result.folder.exists() and not result.record.is_file():
                raise SmoothError(
                    f"{result.folder} exists, and ray-smooth has no record of writing it. "
                    "Move it, or choose another output_dir."
                )

    def journal(self, stage: str, inputs: Inputs, *parts: str) -> Journal:
        return Journal(self.staging / stage, inputs, parts)

    def staged_size(self) -> int:
        """The disk that unfinished work takes already."""
        return sum(path.lstat().st_blocks * 512 for path in self.staging.rglob("*"))

    def write_plan(self, plan: Plan) -> None:
        write_record(self.plan, plan.record())

    def link_stats(self, shared: Path) -> None:
        """A sweep's run points at the statistics that it shares."""
        link = self.stats.folder
        if link.is_symlink():
            link.unlink()
        if not link.exists():
            link.symlink_to(os.path.relpath(shared, self.root))


def saved_inputs(record: Path) -> Inputs:
    inputs = read_record(record).get("inputs") if record.is_file() else None
    return inputs if isinstance(inputs, dict) else {}


def differences(saved: Inputs, wanted: Inputs) -> str:
    changed = sorted(key for key in {*saved, *wanted} if saved.get(key) != wanted.get(key))
    return f"changed: {', '.join(changed)}" if changed else ""
