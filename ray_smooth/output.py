"""The output folder: what is saved in it, for which inputs, and how the model is published."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ray_smooth.errors import SmoothError
from ray_smooth.search.results import CANDIDATES, SCALES, WINNERS
from ray_smooth.stats.store import MANIFEST
from ray_smooth.storage import read_record, write_record

Inputs = Mapping[str, Any]


class Output:
    def __init__(self, output_dir: str, model: Path) -> None:
        self.root = Path(output_dir).expanduser().resolve()
        self.model, self.stats = self.root / "model", self.root / "stats"
        self.staging = self.root / ".unverified"
        self.scales, self.winners = self.root / SCALES, self.root / WINNERS
        self.plan, self.gate = self.root / "plan.json", self.root / "gate.json"
        self.summary = self.root / "summary.json"
        ours = (self.model, self.stats, self.staging)
        if self.root.is_relative_to(model) or any(model.is_relative_to(p.resolve()) for p in ours):
            raise SmoothError(
                f"output_dir={output_dir} overlaps the model in {model}. Choose another."
            )
        in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
        if in_job and "runtime_resources" in self.root.parts:
            raise SmoothError(
                f"output_dir={output_dir} lies in the job's working folder, which Ray deletes. "
                "Give an absolute path on storage that all nodes share."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.root / ".lock").acquire(timeout=0)
        except Timeout:
            raise SmoothError(
                f"Another run is writing to {self.root}. Wait for it to end."
            ) from None
        except OSError as error:
            raise SmoothError(
                f"Cannot write to output_dir={self.root}: {error.strerror}."
            ) from None
        with lock:
            yield

    def saved_stats(self) -> dict[str, Any] | None:
        return _record(self.stats / MANIFEST)

    def has_scales(self, inputs: Inputs) -> bool:
        record = _record(self.winners)
        return record is not None and record.get("inputs") == inputs and self.scales.is_file()

    def model_conflict(self, inputs: Inputs) -> str | None:
        """Why the model in this folder is not the one that these inputs give."""
        if not self.model.exists():
            return None
        if (record := _record(self.gate)) is None:
            return f"{self.model} exists, and ray-smooth has no record of writing it."
        if changed := differences(record.get("inputs", {}), inputs):
            return f"{self.model} holds a finished model of other settings ({changed})."
        return None

    def stats_conflict(self, inputs: Inputs, taps: Mapping[str, int]) -> str | None:
        if (manifest := self.saved_stats()) is None:
            foreign = self.stats.exists() and any(
                path.name not in ("rows", "channels.parquet") and path.suffix != ".tmp"
                for path in self.stats.iterdir()
            )
            return f"{self.stats} holds files that ray-smooth did not write." if foreign else None
        changed = differences(manifest["inputs"], inputs)
        if not changed and taps.items() <= manifest["taps"].items():
            return None
        return (
            f"{self.stats} holds statistics of other settings ({changed or 'fewer taps'}). "
            "To use them as they are, name that folder in stats=."
        )

    def remove_stats(self) -> None:
        (self.stats / MANIFEST).unlink(missing_ok=True)
        _remove(self.stats)

    def remove_scales(self) -> None:
        for name in (WINNERS, SCALES, CANDIDATES):
            _remove(self.root / name)

    def remove_model(self) -> None:
        _remove(self.staging)
        if self.model.exists():
            self.model.rename(self.staging)  # so that a kill leaves no half of a model in place
        for path in (self.staging, self.gate, self.summary):
            _remove(path)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A folder to write the model in. It is gone after the block, published or not."""
        _remove(self.staging)
        try:
            yield self.staging
        finally:
            _remove(self.staging)

    def publish(self, gate: dict[str, Any]) -> None:
        write_record(self.gate, gate)
        self.staging.rename(self.model)


def differences(saved: Inputs, wanted: Inputs) -> str:
    changed = sorted(key for key in {*saved, *wanted} if saved.get(key) != wanted.get(key))
    return f"changed: {', '.join(changed)}" if changed else ""


def _record(path: Path) -> dict[str, Any] | None:
    return read_record(path) if path.is_file() else None


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
