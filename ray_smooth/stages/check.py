"""The check stage: no shards are published until the whole smoothed model has passed on text."""

from ray_smooth.errors import GateError
from ray_smooth.gate.whole_model import CheckResult
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.stages.convert import Convert
from ray_smooth.stages.evaluate import Evaluate, whole_model_check
from ray_smooth.stages.measuring import evaluation_pool
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Task, Workers, run_tasks


class Check(Stage):
    """It has work of its own only if no evaluation has run. The checkpoints' records save it."""

    name = "convert"

    def __init__(self, job: Job, output: Output, evaluation: Evaluate, shards: Convert) -> None:
        self._job, self._output, self._evaluation, self._shards = job, output, evaluation, shards
        self._own: CheckResult | None = None

    @property
    def result(self) -> CheckResult | None:
        return self._own or self._evaluation.checked

    def is_wanted(self) -> bool:
        return self._job.publishes

    def is_goal(self) -> bool:
        return False  # publishing is

    def is_saved(self) -> bool:
        return self.result is not None or not self._shards.missing()

    def run(self, workers: Workers) -> None:
        check, pool = whole_model_check(self._job, self._output), evaluation_pool(self._job)
        task = Task("check the whole model", check.run, ())
        self._own = run_tasks(workers, [task], pool, label="check", unit="model")[task.name]

    def enforce(self) -> None:
        """This comes after the gate, whose errors name the layer at fault."""
        if self.result and (failure := self.result.failure()):
            if self._shards.gated:
                self._shards.gated.journal.discard()
            raise GateError(
                f"The whole-model check failed for the smoothed model: {failure}. This run "
                "published nothing. Each layer passed the gate, so the fault crosses layers or "
                "needs real text. Lower smooth.alpha, or leave an applier out with "
                "smooth.skip_appliers."
            )
