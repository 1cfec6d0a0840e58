"""The publish stage: adds the small files to the checked shards, and moves them into place."""

from dataclasses import asdict
from pathlib import Path

from ray_smooth.errors import SmoothError
from ray_smooth.export.config import export_config
from ray_smooth.run.checkpoints import SavedCheckpoint, source_changed
from ray_smooth.run.folders import ResultFolder
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.stages.check import Check
from ray_smooth.stages.convert import Convert, Gated
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Workers
from ray_smooth.utils.records import Record


class Publish(Stage):
    name = "convert"

    def __init__(self, job: Job, output: Output, shards: Convert, check: Check) -> None:
        self._job, self._output, self._shards, self._check = job, output, shards, check

    def is_wanted(self) -> bool:
        return self._job.publishes

    def is_saved(self) -> bool:
        return all(saved.is_whole() for saved in self._shards.asked())

    def saved_notes(self) -> list[str]:
        return [text for one in self._shards.asked() if one.record for text in one.record.notes]

    def needs(self) -> list[Stage]:
        return [self._shards, self._check]

    def files(self) -> list[Path]:
        return [saved.path for saved in self._shards.asked()]

    def run(self, workers: Workers) -> None:
        gated, shards = self._shards.gated, self._job.weights.shards
        if shards.stamp() != self._shards.target.scales.saved.origin().inputs["model"]:
            self._shards.discard()
            raise source_changed(shards.folder)
        for saved in self._shards.asked():
            if gated and (new := gated.shards.get(saved.result)):
                self._publish(saved, new.folder, self._record(saved.result, gated))
            elif not saved.is_whole():  # only its small files are written again
                journal = self._output.journal("publish", {})
                self._publish(saved, journal.folder / saved.result.folder.name, None)
                journal.discard()
        self._shards.discard()

    def enforce(self) -> None:
        for saved in self._shards.asked():
            if not saved.is_whole():
                raise SmoothError(
                    f"{saved.result.folder} is not as it was just written, so something else is "
                    "changing it. Stop that, and run the same command again."
                )

    def _record(self, result: ResultFolder, gated: Gated) -> Record:
        assert self._check.result
        record: Record = {"layers": gated.errors, "whole_model": asdict(self._check.result)}
        if notes := [*self._shards.notes, *self._check.notes]:
            record["notes"] = notes
        if result == self._output.quantized:
            record["modules"] = len(self._shards.target.selection.projections)
        return record | {"files": gated.files[result]}

    def _publish(self, saved: SavedCheckpoint, staged: Path, new: Record | None) -> None:
        job = self._job
        config = job.source.plain_config() if self._shards.renames(saved.result) else None
        if config and saved.result == self._output.quantized:
            config = export_config(config, self._shards.target.selection, job.layout, job.shapes)
        saved.publish(job.source, staged, new, config)
