"""The serve stage: loads the export and the original in vLLM, and compares with the evaluation."""

import logging
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.server import Served, Server
from ray_smooth.errors import SmoothError
from ray_smooth.evaluation.agreement import Agreement, compare
from ray_smooth.evaluation.predictions import ORIGINAL, SMOOTHED
from ray_smooth.export.hardware import most_ranks
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.stages.evaluate import Evaluate
from ray_smooth.stages.publish import Publish
from ray_smooth.stages.target import Target
from ray_smooth.stages.tasks import Stage, Task, Workers
from ray_smooth.utils.records import Record, digest, read_record, saved_record, write_record

log = logging.getLogger(__name__)

_GENERATIONS, _NEW_TOKENS, _SHOWN_TOKENS = 3, 32, 48
_RECORD_KEYS = {"inputs": dict, "agreement": dict, "generations": list}


class ServerDisagrees(SmoothError):
    """vLLM does not compute what was evaluated. The message's first line says how."""


class Serve(Stage):
    """It runs on the published export, which stays whatever the server makes of it."""

    name = "serve"

    def __init__(
        self, job: Job, output: Output, target: Target, evaluation: Evaluate, publication: Publish
    ) -> None:
        self._job, self._output, self._target = job, output, target
        self._evaluation, self._publication = evaluation, publication

    def record(self) -> Record | None:
        """The saved comparison, if it is of this export, this evaluation and these settings."""
        if not (self._evaluation.is_saved() and self._publication.is_saved()):
            return None
        record = saved_record(self._output.served, _RECORD_KEYS)
        return record if record and record["inputs"] == self._inputs() else None

    def is_wanted(self) -> bool:
        job = self._job
        return job.settings.evaluate.served and job.publishes and job.held_out is not None

    def is_goal(self) -> bool:
        return self.is_wanted()

    def is_saved(self) -> bool:
        """A mismatch is tried again, since the server may have been mended."""
        record = self.record()
        return record is not None and _agreement(record).failure() is None

    def needs(self) -> list[Stage]:
        return [self._evaluation, self._publication]

    def files(self) -> list[Path]:
        return [self._output.served]

    def run(self, workers: Workers) -> None:
        job, evaluated = self._job, self._evaluation.record()
        assert job.held_out
        assert evaluated
        sequences = [ids.tolist() for c in job.held_out.chunks for ids in c.streams["source"]]
        halves = [(ids[: len(ids) // 2], len(ids) // 2) for ids in sequences[:_GENERATIONS]]
        prompts = [(ids, min(room, _NEW_TOKENS)) for ids, room in halves]
        served: dict[str, Served] = {}
        for variant, spec in self._engines().items():
            log.info("Loading %s in vLLM.", spec.model)
            task = Task(f"serve {spec.model.name}", Server.predict, (sequences, prompts))
            served[variant] = workers.serve(spec, task)
        log_probs = {variant: one.log_probs for variant, one in served.items()}
        generations = [
            {
                "prompt": job.texts.decode(ids[-_SHOWN_TOKENS:]),
                "original": job.texts.decode(served[ORIGINAL].continuations[number]),
                "export": job.texts.decode(served[SMOOTHED].continuations[number]),
            }
            for number, (ids, _) in enumerate(prompts)
        ]
        agreement = compare(evaluated["log_probs"], log_probs, job.dtype)
        record = {"agreement": asdict(agreement), "generations": generations}
        write_record(self._output.served, {"inputs": self._inputs(), **record})

    def enforce(self) -> None:
        record = self.record()
        assert record
        if failure := _agreement(record).failure():
            raise ServerDisagrees(
                f"The server does not compute what was evaluated: in vLLM, {failure}.\n"
                f"{self._output.quantized.folder} passed the gate and stays, so suspect this "
                "vLLM's kernels on this hardware, or a later change to the files. "
                f"{self._output.served} has the figures."
            )

    def _engines(self) -> dict[str, EngineSpec]:
        """The export's comes first, since it is the likelier to fail."""
        job, text = self._job, self._job.held_out
        assert text
        original = replace(
            job.engine_for("vllm", text),
            model=job.original.folder,
            chunk_tokens=1,
            chunk_sequences=1,
        )
        ranks = most_ranks(self._target.selection, job.layout.taps, original.ranks)
        export = replace(original, model=self._output.quantized.folder, ranks=ranks)
        return {SMOOTHED: export, ORIGINAL: original}

    def _inputs(self) -> dict[str, Any]:
        engine = self._job.settings.engine
        return {
            "export": digest(read_record(self._output.quantized.record)),
            "evaluation": digest(self._evaluation.record()),
            "engine": digest([self._job.dtype, engine.tensor_parallel_size, engine.vllm_args]),
        }


def _agreement(record: Record) -> Agreement:
    return Agreement(**{one.name: record["agreement"][one.name] for one in fields(Agreement)})
