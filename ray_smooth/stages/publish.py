"""The publish stage: adds the small files to the gated shards, and moves them into place."""

from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.source import INDEX
from ray_smooth.export.config import quantization_config, write_config
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.stages.convert import Convert
from ray_smooth.stages.tasks import Stage, Workers


class Publish(Stage):
    name = "convert"

    def __init__(self, job: Job, output: Output, shards: Convert) -> None:
        self._job, self._output, self._shards = job, output, shards

    def is_wanted(self) -> bool:
        return self._job.publishes

    def is_goal(self) -> bool:
        return self.is_wanted()

    def is_saved(self) -> bool:
        return not self._shards.missing()

    def needs(self) -> list[Stage]:
        return [self._shards]

    def run(self, workers: Workers) -> None:
        job, output, gated = self._job, self._output, self._shards.gated
        assert gated
        others, left_out = job.source.other_files()
        for result, shards in gated.shards.items():
            record: dict[str, object] = {
                "inputs": self._shards.inputs[result],
                "layers": gated.errors,
            }
            record["left_out"] = left_out
            if result == output.model:
                writer.copy_files(job.source.folder, shards.folder, others)
            else:
                copied = [name for name in others if name not in ("config.json", INDEX)]
                writer.copy_files(job.source.folder, shards.folder, copied)
                writer.write_index(shards)
                config = quantization_config(job.selection, job.layout, job.shapes)
                write_config(shards.folder, job.source.folder, config)
                record["modules"] = len(job.selection.projections)
            result.publish(shards.folder, record)
        gated.journal.discard()
