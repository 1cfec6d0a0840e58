"""The serve stage: loads the export and the original in vLLM, and compares with the evaluation."""

import logging
from dataclasses import asdict, replace

from ray_smooth.corpus.prompts import Prompt
from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.server import Served, Server
from ray_smooth.errors import SmoothError
from ray_smooth.evaluation.agreement import Agreement, compare
from ray_smooth.evaluation.predictions import ORIGINAL, SMOOTHED
from ray_smooth.export.serving import most_ranks, vllm_needs
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.saved import Origin, Saved
from ray_smooth.stages.evaluate import Evaluate
from ray_smooth.stages.publish import Publish
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.target import Target
from ray_smooth.stages.tasks import Task, Workers
from ray_smooth.utils.records import Record, StageRecord, digest, read_record

log = logging.getLogger(__name__)

_GENERATIONS, _NEW_TOKENS, _SHOWN_TOKENS = 3, 32, 48


class ServedRecord(StageRecord):
    agreement: Record
    generations: list[Record]

    def failure(self) -> str | None:
        return Agreement(**self.agreement).failure()


class ServerDisagrees(SmoothError):
    """vLLM does not compute what was evaluated. The message's first line says how."""


class Serve(Stage):
    """It runs on the published export, which stays whatever the server makes of it."""

    name = "serve"
    saved: Saved[ServedRecord]

    def __init__(
        self, job: Job, output: Output, target: Target, evaluation: Evaluate, publication: Publish
    ) -> None:
        self._job, self._output, self._target = job, output, target
        self._evaluation, self._publication = evaluation, publication
        self.saved = Saved(output.served, ServedRecord, self._origin)

    def is_wanted(self) -> bool:
        job = self._job
        return job.settings.evaluate.served and job.publishes and job.held_out is not None

    def is_saved(self) -> bool:
        """A mismatch is tried again, since the server may have been mended."""
        if not (self._evaluation.is_saved() and self._publication.is_saved()):
            return False
        record = self.saved.load()
        return record is not None and record.failure() is None

    def needs(self) -> list[Stage]:
        return [self._evaluation, self._publication]

    def run(self, workers: Workers) -> None:
        job, evaluated = self._job, self._evaluation.saved.load()
        assert job.held_out
        assert evaluated
        assert evaluated.log_probs
        sequences, prompts = job.held_out.sources, []
        for ids, pictures in sequences[:_GENERATIONS]:
            half = (len(ids) + (pictures.length if pictures else 0)) // 2
            prompts.append(Prompt("0", ids[:half], pictures, min(len(ids) - half, _NEW_TOKENS)))
        served: dict[str, Served] = {}
        for variant, spec in self._engines().items():
            log.info("Loading %s in vLLM.", spec.model)
            task = Task(f"serve {spec.model.name}", Server.predict, (sequences, prompts))
            served[variant] = workers.serve(spec, task)
        log_probs = {variant: one.log_probs for variant, one in served.items()}
        generations = [
            {
                "prompt": job.texts.decode(prompt.ids[-_SHOWN_TOKENS:].tolist()),
                "original": job.texts.decode(served[ORIGINAL].continuations[number]),
                "export": job.texts.decode(served[SMOOTHED].continuations[number]),
            }
            for number, prompt in enumerate(prompts)
        ]
        agreement = compare(evaluated.log_probs, log_probs, job.dtype)
        self.saved.save({"agreement": asdict(agreement), "generations": generations})

    def enforce(self) -> None:
        record = self.saved.load()
        assert record
        if failure := record.failure():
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
        folder, needs = self._output.quantized.folder, vllm_needs(self._target.selection)
        export = replace(original, model=folder, ranks=ranks, export=needs)
        return {SMOOTHED: export, ORIGINAL: original}

    def _origin(self) -> Origin:
        engine = self._job.settings.engine
        inputs = {
            "export": read_record(self._output.quantized.record)["checksum"],
            "evaluation": read_record(self._output.evaluation)["checksum"],
            "engine": digest([self._job.dtype, engine.tensor_parallel_size, engine.vllm_args]),
        }
        return Origin(inputs)
