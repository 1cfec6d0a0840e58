"""The sensitivity stage: measures each block's part of the export's KL divergence."""

from collections import Counter
from pathlib import Path

from ray_smooth.plan.names import block_of
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.stages.evaluate import Evaluate
from ray_smooth.stages.measuring import unit_losses
from ray_smooth.stages.target import Target
from ray_smooth.stages.tasks import Stage, Workers
from ray_smooth.utils.records import Record, saved_record, write_record

_RECORD_KEYS = {"inputs": dict, "blocks": dict}


class Sensitivity(Stage):
    name = "sensitivity"

    def __init__(self, job: Job, output: Output, target: Target, evaluation: Evaluate) -> None:
        self._job, self._output, self._target, self._evaluation = job, output, target, evaluation

    def record(self) -> Record | None:
        """The saved parts, if they are of the model and the text that this run evaluates."""
        record = saved_record(self._output.sensitivity, _RECORD_KEYS)
        is_ours = record and self._evaluation.origin.is_that_of(record, self._job, self._output)
        return record if is_ours else None

    def is_wanted(self) -> bool:
        return self._job.settings.evaluate.sensitivity and self._evaluation.is_wanted()

    def is_goal(self) -> bool:
        return self.is_wanted()

    def is_saved(self) -> bool:
        return self.record() is not None

    def needs(self) -> list[Stage]:
        return self._target.for_quantizing()

    def files(self) -> list[Path]:
        return [self._output.sensitivity]

    def run(self, workers: Workers) -> None:
        assert self._job.held_out
        evaluator, units = self._target.evaluator(self._job.held_out), self._target.selection.units
        blocks: Counter[str] = Counter()
        for unit, loss in unit_losses(workers, self._job, evaluator).items():
            blocks.update({block_of(units[unit][0]): loss})
        found = {"blocks": dict(blocks.most_common())}
        write_record(self._output.sensitivity, self._evaluation.origin.record() | found)

    def enforce(self) -> None:
        advice = f" {self._output.sensitivity} lists the blocks, with the worst first."
        self._evaluation.require_limits(advice)
