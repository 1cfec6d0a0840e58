"""The output folder: what is saved in it, for which inputs, and how the model is published."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ray_smooth.errors import SmoothError
from ray_smooth.search.results import SCALES, WINNERS
from ray_smooth.stats.store import MANIFEST, read_manifest
from ray_smooth.storage import read_record, write_record

Inputs = Mapping[str, Any]


class Output:
    def __init__(self, output_dir: str, model: Path) -> None:
        self.root = Path(output_dir).expanduser().resolve()
        self.model, self.stats = self.root / "model", self.root / "stats"
        self.staging, self._replaced = self.root / ".unverified", self.root / ".replaced"
        self.scales, self.winners = self.root / SCALES, self.root / WINNERS
        self.plan, self.gate = self.root / "plan.json", self.root / "gate.json"
        self.summary = self.root / "summary.json"
        ours = (self.model, self.stats, self.staging, self._replaced)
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

    def refuse_foreign_folders(self) -> None:
        """Not even `overwrite` removes what ray-smooth did not write."""
        for folder, record in ((self.model, self.gate), (self.stats, self.stats / MANIFEST)):
            if folder.exists() and not record.is_file():
                raise SmoothError(
                    f"{folder} exists, and ray-smooth has no record of writing it. "
                    "Move it, or choose another output_dir."
                )

    def has_scales(self, inputs: Inputs) -> bool:
        saved = self.winners.is_file() and self.scales.is_file()
        return saved and read_record(self.winners).get("inputs") == inputs

    def has_model(self, inputs: Inputs) -> bool:
        return self.model.exists() and not self.model_conflict(inputs)

    def model_conflict(self, inputs: Inputs) -> str | None:
        """Why the model in this folder is not the one that these inputs give."""
        if self.model.exists() and (
            changed := differences(read_record(self.gate).get("inputs", {}), inputs)
        ):
            return f"{self.model} holds a finished model of other settings ({changed})."
        return None

    def has_stats(self, inputs: Inputs, taps: Mapping[str, int]) -> bool:
        return self.stats.exists() and not self.stats_conflict(inputs, taps)

    def stats_conflict(self, inputs: Inputs, taps: Mapping[str, int]) -> str | None:
        if not self.stats.exists():
            return None
        manifest = read_manifest(self.stats)
        changed = differences(manifest["inputs"], inputs)
        if not changed and taps.items() <= manifest["taps"].items():
            return None
        return (
            f"{self.stats} holds statistics of other settings ({changed or 'fewer taps'}). "
            "To use them as they are, name that folder in stats=."
        )

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A folder to write a result in. It is gone after the block, published or not."""
        for folder in (self.staging, self._replaced):
            _remove(folder)
        try:
            yield self.staging
        finally:
            _remove(self.staging)

    def publish_stats(self) -> None:
        with self._replacing(self.stats):
            self.staging.rename(self.stats)

    def publish_model(self, gate: dict[str, Any]) -> None:
        with self._replacing(self.model):
            write_record(self.gate, gate)
            self.staging.rename(self.model)

    @contextmanager
    def _replacing(self, folder: Path) -> Iterator[None]:
        """An earlier result goes only once its replacement is in place."""
        if folder.exists():
            folder.rename(self._replaced)
        yield
        _remove(self._replaced)


def differences(saved: Inputs, wanted: Inputs) -> str:
    changed = sorted(key for key in {*saved, *wanted} if saved.get(key) != wanted.get(key))
    return f"changed: {', '.join(changed)}" if changed else ""


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
