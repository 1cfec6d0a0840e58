"""The check stage: no shards are published until the whole smoothed model has passed on text."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from ray_smooth.errors import GateError
from ray_smooth.gate.whole_model import CheckResult, LayerCheck, WholeModelCheck
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.stages.convert import Convert
from ray_smooth.stages.measuring import evaluation_pool, state_bytes
from ray_smooth.stages.tasks import Task, Workers, run_tasks
from ray_smooth.stages.walking import Part, WalkingStage, run_walk, saves_every
from ray_smooth.utils.notes import note
from ray_smooth.utils.packed import Packed


class Check(WalkingStage):
    """The checkpoints' records save its result."""

    name = "convert"

    def __init__(self, job: Job, output: Output, shards: Convert) -> None:
        self._job, self._output, self._shards = job, output, shards
        self.result: CheckResult | None = None

    def is_wanted(self) -> bool:
        return self._job.publishes

    def is_goal(self) -> bool:
        return False  # publishing is

    def is_saved(self) -> bool:
        return self.result is not None or not self._shards.missing()

    def can_join(self) -> bool:
        """Unknown code may pass values between layers in any way, so it stays in one process."""
        return self._job.is_plain

    def run(self, workers: Workers) -> None:
        self._run(workers, self._check.stored_dtype())

    def part(self, workers: Workers, earlier: Sequence[Part]) -> Part:
        return self._part(workers, self._check.stored_dtype())

    def _run(self, workers: Workers, dtype: torch.dtype) -> None:
        if self.can_join():
            run_walk(workers, [self._part(workers, dtype)])
            return
        task, pool = (
            Task("check the whole model", self._check.run, (dtype,)),
            evaluation_pool(self._job),
        )
        self._conclude(
            workers, run_tasks(workers, [task], pool, label="check", unit="model")[task.name]
        )

    def _part(self, workers: Workers, dtype: torch.dtype) -> Part:
        job, check = self._job, self._check
        layers = {layer.name: layer for layer in job.layout.layers}
        inputs = self._shards.target.scales.smoothed_origin().record()
        inputs |= {"text": check.text.digest(), "dtype": str(dtype), "device": workers.device}
        history = job.depth * state_bytes(job, check.text.tokens, "float32")  # on average

        def conclude(results: Mapping[str, Any]) -> None:
            found = results[job.layout.layers[-1].name]
            self._conclude(workers, CheckResult(**found) if found else None)

        return Part(
            "check",
            "layers",
            evaluation_pool(job),
            self._output.journal("check", inputs),
            sizes=dict.fromkeys(layers, 1),
            visit=lambda place: LayerCheck(check, dtype, layers[place]),
            conclude=conclude,
            lanes=["passes"],
            saves_every=saves_every(history, job.layer_bytes),
        )

    def _conclude(self, workers: Workers, result: CheckResult | None) -> None:
        self.result = result
        if result is None:
            note("The original model overflows in float16, so it is checked in bfloat16.")
            self._run(workers, torch.bfloat16)

    @cached_property
    def _check(self) -> WholeModelCheck:
        job = self._job
        assert job.check_text
        folds = SavedFolds.open(self._output.scales, job.sites).by_layer(job.layout.layers)
        return WholeModelCheck(job.layered, job.check_text, Packed(folds), job.layered_unrotated)

    def enforce(self) -> None:
        """This comes after the gate, whose errors name the layer at fault."""
        if self.result and (failure := self.result.failure()):
            self._shards.discard()
            raise GateError(
                f"The whole-model check failed for the smoothed model: {failure}. This run "
                "published nothing. Each layer passed the gate, so the fault crosses layers or "
                "needs real text. Lower smooth.alpha, or leave an applier out with "
                "smooth.skip_appliers."
            )
