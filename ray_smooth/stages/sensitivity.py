"""The sensitivity stage: measures each block's part of the export's KL divergence."""

from collections import Counter

from ray_smooth.plan.names import block_of
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.saved import Saved
from ray_smooth.stages.evaluate import Evaluate
from ray_smooth.stages.measuring import unit_losses
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.target import Target
from ray_smooth.stages.tasks import Workers
from ray_smooth.utils.records import StageRecord


class SensitivityRecord(StageRecord):
    blocks: dict[str, float]  # each one's part, the largest first


class Sensitivity(Stage):
    name = "sensitivity"
    saved: Saved[SensitivityRecord]

    def __init__(self, job: Job, output: Output, target: Target, evaluation: Evaluate) -> None:
        self._job, self._target, self._evaluation = job, target, evaluation
        self.saved = Saved(output.sensitivity, SensitivityRecord, evaluation.saved.origin)

    def is_wanted(self) -> bool:
        return self._job.settings.evaluate.sensitivity and self._evaluation.is_wanted()

    def needs(self) -> list[Stage]:
        return self._target.for_quantizing()

    def run(self, workers: Workers) -> None:
        assert self._job.held_out
        evaluator, units = self._target.evaluator(self._job.held_out), self._target.selection.units
        blocks: Counter[str] = Counter()
        for unit, loss in unit_losses(workers, self._job, evaluator).items():
            blocks.update({block_of(units[unit][0]): loss})
        self.saved.save({"blocks": dict(blocks.most_common())})

    def enforce(self) -> None:
        advice = f" {self.saved.path} lists the blocks, with the worst first."
        self._evaluation.require_limits(advice)
