"""The serve stage: loads the export and the original in vLLM, and compares what they do."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace

from pydantic import Field

from ray_smooth.corpus.prompts import Prompt
from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.server import Served, Server
from ray_smooth.errors import SmoothError
from ray_smooth.evaluation.agreement import Agreement, compare
from ray_smooth.evaluation.answers import Faults, failure, long_prompts
from ray_smooth.evaluation.predictions import ORIGINAL, SMOOTHED
from ray_smooth.export.serving import most_ranks, vllm_needs
from ray_smooth.plan.configs import language_config, most_tokens
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.saved import Origin, Saved
from ray_smooth.run.writing import for_writing, stop_tokens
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
    answers: dict[str, Record] = Field(default_factory=dict)  # each model's `Faults`

    def mismatch(self) -> str | None:
        return Agreement(**self.agreement).failure()

    def degenerates(self) -> str | None:
        return failure(*(Faults(**self.answers[variant]) for variant in (ORIGINAL, SMOOTHED)))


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
        return record is not None and record.mismatch() is None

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
        longest = most_tokens(language_config(job.config))
        length, stops = job.settings.evaluate.answer_length, stop_tokens(job)
        questions = long_prompts(job.held_out, job.texts.answers(), length, longest)
        for variant, spec in self._engines(workers, questions).items():
            log.info("Loading %s in vLLM.", spec.model)
            task = Task(
                f"serve {spec.model.name}", Server.predict, (sequences, prompts, questions, stops)
            )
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
        answers = {name: asdict(Faults.of(one.answers, stops)) for name, one in served.items()}
        found = {"agreement": asdict(agreement), "generations": generations, "answers": answers}
        self.saved.save(found)

    def enforce(self) -> None:
        record = self.saved.load()
        assert record
        degenerates = record.degenerates()
        if mismatch := record.mismatch():
            also = f", and {degenerates}" if degenerates else ""
            raise ServerDisagrees(
                f"The server does not compute what was evaluated: in vLLM, {mismatch}{also}.\n"
                f"{self._output.quantized.folder} passed the gate and stays, so suspect this "
                "vLLM's kernels on this hardware, or a later change to the files. "
                f"{self._output.served} has the figures."
            )
        if degenerates:
            raise SmoothError(
                f"In vLLM, {degenerates}. Do not ship {self._output.quantized.folder}: choose a "
                f"scheme with more bits. {self._output.served} has the figures."
            )

    def _engines(self, workers: Workers, questions: Sequence[Prompt]) -> dict[str, EngineSpec]:
        """The export's comes first, since it is the likelier to fail."""
        job, text = self._job, self._job.held_out
        assert text
        longest = max(text.longest, *(len(one.ids) + one.room for one in questions))
        original = replace(job.engine_for("vllm", text), model=job.original.folder, longest=longest)
        original = for_writing(job, original, workers.device, workers.memory)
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
            "evaluate.answer_length": self._job.settings.evaluate.answer_length,
        }
        return Origin(inputs)
