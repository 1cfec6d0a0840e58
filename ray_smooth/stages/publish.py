"""The publish stage: adds the small files to the checked shards, and moves them into place."""

from dataclasses import asdict
from pathlib import Path

from ray_smooth.errors import SmoothError
from ray_smooth.export.config import quantization_config
from ray_smooth.run.checkpoints import source_changed
from ray_smooth.run.folders import ResultFolder
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.stages.check import Check
from ray_smooth.stages.convert import Convert, Gated
from ray_smooth.stages.tasks import Stage, Workers
from ray_smooth.utils.records import Record


class Publish(Stage):
    name = "convert"

    def __init__(self, job: Job, output: Output, shards: Convert, check: Check) -> None:
        self._job, self._output, self._shards, self._check = job, output, shards, check

    def is_whole(self, result: ResultFolder) -> bool:
        """Whether a published checkpoint is, in every file, what this run would publish."""
        return self._shards.has_shards(result) and self._shards.saved[result].has_small_files

    def is_wanted(self) -> bool:
        return self._job.publishes

    def is_goal(self) -> bool:
        return self.is_wanted()

    def is_saved(self) -> bool:
        return all(map(self.is_whole, self._shards.asked()))

    def needs(self) -> list[Stage]:
        return [self._shards, self._check]

    def files(self) -> list[Path]:
        return [result.record for result in self._shards.asked()]

    def run(self, workers: Workers) -> None:
        gated, shards = self._shards.gated, self._job.weights.shards
        if shards.stamp() != self._shards.target.scales.inputs["model"]:
            if gated:
                gated.journal.discard()
            raise source_changed(shards.folder)
        for result in self._shards.asked():
            if gated and result in gated.shards:
                self._publish_new(result, gated)
            elif not self.is_whole(result):
                self._refresh(result)
        if gated:
            gated.journal.discard()
        self._shards.inspect()

    def enforce(self) -> None:
        for result in self._shards.asked():
            if not self.is_whole(result):
                raise SmoothError(
                    f"{result.folder} is not as it was just written, so something else is changing "
                    "it. Stop that, and run the same command again."
                )

    def _publish_new(self, result: ResultFolder, gated: Gated) -> None:
        assert self._check.result
        record = self._shards.origin(result).record() | {"layers": gated.errors}
        record["whole_model"] = asdict(self._check.result)
        if result == self._output.quantized:
            record["modules"] = len(self._shards.target.selection.projections)
        record["files"] = gated.files[result]
        self._publish(result, gated.shards[result].folder, record, keeps_shards=False)

    def _refresh(self, result: ResultFolder) -> None:
        """Write the small files again, beside shards that are still right."""
        record, journal = self._shards.saved[result].record, self._output.journal("publish", {})
        assert record
        self._publish(result, journal.folder / result.folder.name, record, keeps_shards=True)
        journal.discard()

    def _publish(
        self, result: ResultFolder, staged: Path, record: Record, keeps_shards: bool
    ) -> None:
        job = self._job
        config = job.source.plain_config() if self._shards.renames(result) else None
        if config and result == self._output.quantized:
            chosen = self._shards.target.selection, job.layout, job.shapes
            config["quantization_config"] = quantization_config(*chosen)
        saved = self._shards.saved[result]
        self.notes = [*self.notes, *saved.publish(job.source, staged, record, config, keeps_shards)]
