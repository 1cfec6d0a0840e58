"""The generate stage: has the model write the text that it is then calibrated and evaluated on."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ray_smooth.corpus.prompts import Prompt
from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.server import Server
from ray_smooth.engines.writer import NoRoomToWrite, Writer
from ray_smooth.plan.configs import picture_token
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.saved import Origin, Saved
from ray_smooth.run.writing import stop_tokens, without_writing, writer
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Task, Workers, progress
from ray_smooth.utils.records import StageRecord, digest, saved_record

log = logging.getLogger(__name__)


class GeneratedRecord(StageRecord):
    written: dict[str, list[int]]  # by the prompt's key, for every run that has used this file
    unable: list[str]  # digests of the engine settings with which no device held the model


def sweep_folder(job: Job, root: Path) -> Path:
    """Where a sweep keeps this model's text, for all its runs."""
    return root / f"text-{digest(_origin(job).inputs)}"


def _origin(job: Job) -> Origin:
    return Origin({"model": job.weights.shards.stamp(), "weights": job.weights_digest})


class Generate(Stage):
    """`store` is the output folder that holds the text. A sweep's runs share one."""

    name = "generate"
    saved: Saved[GeneratedRecord]

    def __init__(self, job: Job, output: Output, store: Output) -> None:
        self._job, self._output, engine = job, output, job.settings.engine
        self._engine = digest(engine.model_dump(exclude={"replicas", "vllm_args"}))
        self._has_declined = False
        origin = _origin(job)
        self.saved = Saved(store.generated, GeneratedRecord, lambda: origin)

    def finished_job(self) -> Job:
        """The same job, with its whole text."""
        if self._is_unable():
            return without_writing(self._job)
        return self._job.with_texts(self._job.texts.with_written(self._written()))

    def is_wanted(self) -> bool:
        return True

    def is_saved(self) -> bool:
        return self._is_unable() or not self._left()

    def conflict(self, runs: bool) -> str | None:
        if changed := self.saved.changes():
            return f"{self.saved.path} holds the text of another model ({changed})."
        for path in (self._output.stats.record, self._output.winners):
            record = saved_record(path, StageRecord) if self._job.texts.is_own else None
            if record and record.inputs.get("data") == self._shipped_digest:
                return (
                    f"{self._output.root} was calibrated on the shipped corpus, and this run would "
                    "take the model's own text. To keep it, set data.generate=false."
                )
        return None

    def run(self, workers: Workers) -> None:
        job, left, record = self._job, self._left(), self.saved.load()
        unable = set(record.unable if record else ()) - {self._engine}
        with suppress(NoRoomToWrite):
            if spec := writer(job, left, workers.device, workers.memory):
                self._write(workers, spec, left, sorted(unable))
                return
        self._has_declined = True
        self.saved.save({"written": self._written(), "unable": sorted({*unable, self._engine})})

    def _write(
        self, workers: Workers, spec: EngineSpec, left: Sequence[Prompt], unable: list[str]
    ) -> None:
        job, written = self._job, self._written()
        kind, stops = Server if spec.name == "vllm" else Writer, stop_tokens(job)
        tasks = [
            Task(f"write batch {number}", kind.write, (some, stops), len(some))
            for number, some in enumerate(_batches(left, spec.chunk_sequences))
        ]
        picture, total = picture_token(job.config), len(job.texts.prompts)
        log.info("Loading the model in %s, to write its own text.", spec.name)
        with progress(workers, self.name, total, "sequences", total - len(left)) as bar:

            def done(task: Task, found: dict[str, list[int]]) -> None:
                for key, ids in found.items():
                    written[key] = [token for token in ids if token != picture]
                self.saved.save({"written": dict(sorted(written.items())), "unable": unable})
                bar.advance(task.size)

            workers.write(kind, spec, job.settings.engine.replicas, tasks, done)

    def _written(self) -> dict[str, list[int]]:
        record = self.saved.load()
        return dict(record.written) if record else {}

    def _left(self) -> list[Prompt]:
        written = self._written()
        return [prompt for prompt in self._job.texts.prompts if prompt.key not in written]

    def _is_unable(self) -> bool:
        """An earlier run's finding holds only for the results that were made after it."""
        record, output = self.saved.load(), self._output
        has_results = output.stats.record.exists() or output.winners.exists()
        stands = has_results and not self._job.settings.overwrite
        return self._has_declined or bool(stands and record and self._engine in record.unable)

    @cached_property
    def _shipped_digest(self) -> str:
        return self._job.texts.without_generate().digest()


def _batches(prompts: Sequence[Prompt], size: int) -> list[Sequence[Prompt]]:
    """Prompts of like length go together, so that a batch ends at about one time."""
    ordered = sorted(prompts, key=lambda prompt: (prompt.room, prompt.key))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]
