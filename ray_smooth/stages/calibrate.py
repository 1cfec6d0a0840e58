"""The calibrate stage: runs the corpus through the model, and saves each tap's statistics."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ray_smooth.corpus.chunks import Chunk, Corpus, excerpt
from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.rank import Rank, make_reference
from ray_smooth.engines.reference import Reference
from ray_smooth.errors import SmoothError
from ray_smooth.run.imported import calibration_inputs, rotation_inputs
from ray_smooth.run.job import Job, with_rows
from ray_smooth.run.journal import Journal
from ray_smooth.run.origin import Origin
from ray_smooth.run.output import Output
from ray_smooth.settings.schema import Settings
from ray_smooth.stages.tasks import Done, Pool, Stage, Task, Workers, progress, run_tasks
from ray_smooth.stats.recorder import FIRST_ROWS, NonFiniteActivation, Sampling
from ray_smooth.stats.store import (
    MANIFEST,
    MANIFEST_KEYS,
    TEXT,
    damaged_file,
    require_intact,
    save_stats,
)
from ray_smooth.stats.table import Stats
from ray_smooth.utils.records import Record, digest, remove_unfinished, saved_record

log = logging.getLogger(__name__)

_REFERENCE_TOKENS = 512


def fingerprint(job: Job) -> dict[str, Any]:
    """All that the statistics depend on. The engine and its size are not among it."""
    if job.imported:
        return job.imported.inputs
    assert job.corpus
    return {
        "model": job.weights.shards.stamp(),
        "weights": job.weights_digest,
        "data": job.corpus.digest(),
        "engine.dtype": job.dtype,
        "seed": job.settings.seed,
        **calibration_inputs(job.settings),
        **rotation_inputs(job.settings),
    }


def format_1_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs that format 1 knew. Stored digests and folder names are made from these."""
    return {name: value for name, value in inputs.items() if name != "weights"}


def sweep_folder(job: Job, root: Path) -> Path:
    """Where a sweep keeps this job's statistics, for all the runs that can share them."""
    inputs = fingerprint(job)
    earlier = root / digest([format_1_inputs(inputs), job.tap_widths])
    return earlier if earlier.exists() else root / digest([inputs, job.tap_widths])


def with_saved_rows(job: Job, store: Output) -> Job:
    """The job with the saved statistics' `calibrate.rows`, if they differ in nothing else.

    That default follows the rounding, and another rounding must need no second calibration.
    """
    manifest = saved_record(store.stats.record, MANIFEST_KEYS)
    saved = manifest["inputs"].get("calibrate.rows") if manifest and job.corpus else None
    wanted = job.settings.calibrate.sampled_rows
    if not manifest or not isinstance(saved, int) or saved == wanted:
        return job
    kept = replace(job, settings=with_rows(job.settings, saved))
    if Origin(fingerprint(kept)).changes(manifest, kept, store):
        return job
    if saved > wanted:
        return kept
    note = (
        f"The saved statistics have {saved:,} rows of each tap, and a fresh run would take "
        f"{wanted:,}. To calibrate again, set calibrate.rows={wanted} and overwrite=true."
    )
    log.warning(note)
    return replace(kept, notes=(*job.notes, note))


class Calibrate(Stage):
    """`store` is the output folder that holds the statistics. A sweep's runs share one."""

    name = "calibrate"

    def __init__(self, job: Job, store: Output) -> None:
        self._job, self._store = job, store
        self.folder = (job.imported and job.imported.folder) or store.stats.folder
        self.messages = 0  # that the reducer got
        self._manifest, self._problem = self._inspect()
        if self._manifest and job.imported and job.imported.folder:
            self._refuse_other_weights(self._manifest)

    def _refuse_other_weights(self, manifest: Record) -> None:
        job, theirs = self._job, manifest["inputs"].get("weights")
        same = manifest["weights"] == job.weights.shards.sample_digest()
        if (
            not (same and theirs in (None, job.weights_digest))
            and not job.settings.stats_from_other_weights
        ):
            raise SmoothError(
                f"stats={self.folder} was collected on other weights of the same shape, whose "
                "activations can differ enough to ruin this model. Remove stats= to calibrate, or "
                "set stats_from_other_weights=true."
            )

    @cached_property
    def inputs(self) -> dict[str, Any]:
        return fingerprint(self._job)

    def is_wanted(self) -> bool:
        return bool(self._job.plan.taps)

    def is_goal(self) -> bool:
        damaged = self.folder.exists() and self._manifest is None
        return self.is_wanted() and (self._job.settings.stage == "calibrate" or damaged)

    def is_saved(self) -> bool:
        return self._manifest is not None and not self._problem

    def files(self) -> list[Path]:
        return [self.folder / MANIFEST]

    def conflict(self, runs: bool) -> str | None:
        return self._problem if runs else None

    def require_rows(self) -> None:
        """Raise if the sampled rows are damaged. They are large, so only their reader checks."""
        require_intact(self.folder, rows=True)

    def _inspect(self) -> tuple[Record | None, str | None]:
        """The saved manifest, and why its statistics cannot serve this run."""
        job, imported = self._job, self._job.imported
        if imported and not imported.stats and not imported.folder:
            return None, None
        manifest = saved_record(self.folder / MANIFEST, MANIFEST_KEYS)
        if manifest is None or (imported and imported.folder):
            return manifest, None
        changed = Origin(self.inputs).changes(manifest, job, self._store)
        if changed or not job.tap_widths.items() <= manifest["taps"].items():
            return manifest, (
                f"{self.folder} holds statistics of other settings ({changed or 'fewer taps'}). "
                "To use them as they are, name that folder in stats=."
            )
        path = damaged_file(self.folder, rows=job.settings.overwrite)
        return (
            manifest,
            f"{path} is missing or damaged, so calibration must run again." if path else None,
        )

    def run(self, workers: Workers) -> None:
        job = self._job
        manifest = {
            "inputs": self.inputs,
            "weights": job.weights.shards.sample_digest(),
            "taps": job.tap_widths,
        }
        if job.imported and job.imported.stats:
            journal = self._save_imported(job.imported.stats, manifest)
        else:
            journal = self._collect(workers, manifest)
        remove_unfinished(journal.folder / "stats")
        self.notes = self._store.stats.publish(journal.folder / "stats")
        self._manifest, self._problem = self._inspect()
        journal.discard()

    def _save_imported(self, stats: Stats, manifest: dict[str, Any]) -> Journal:
        manifest = manifest | {
            "taps": {name: len(tap.absmax) for name, tap in stats.items()},
            "engine": "AngelSlim",
            "ranks": 1,
            "tokens": 0,
            "chunks": 0,
            "row_chunks": [],
            "expert_rows": False,
        }
        journal = self._store.journal("calibrate", manifest, "stats")
        save_stats(journal.folder / "stats", stats, manifest)
        return journal

    def _collect(self, workers: Workers, manifest: dict[str, Any]) -> Journal:
        job, engine, corpus = self._job, self._job.engine(workers.device), self._job.corpus
        assert corpus
        manifest = manifest | {
            "engine": engine.name,
            "ranks": engine.ranks,
            "tokens": corpus.tokens,
            "chunks": len(corpus.chunks),
            "row_chunks": corpus.row_chunks,
            "expert_rows": engine.expert_rows,
        }
        journal = self._store.journal("calibrate", manifest, "stats")
        if engine.name == "vllm" and job.layout.derives_vllm:
            engine = replace(engine, reference=self._reference(workers, engine, corpus))
        log.info("Loading the model in %s.", engine.name)
        calibration = Calibration(engine, corpus, job.settings, journal.folder, manifest)
        job.texts.seen.save(calibration.folder / TEXT)
        try:
            self.messages = workers.collect(calibration)
        except NonFiniteActivation:
            job.weights.require_all_finite()  # a damaged weight is the likelier cause
            raise
        return journal

    def _reference(self, workers: Workers, engine: EngineSpec, corpus: Corpus) -> Reference:
        """What transformers sees in a little text, for vLLM's ranks to compare themselves with."""
        chunk = excerpt(corpus, _REFERENCE_TOKENS, _REFERENCE_TOKENS).chunks[0]
        task = Task("observe with transformers", make_reference, (engine, chunk))
        pool = Pool(1, 1, self._job.worker_memory, gpu=True)
        return run_tasks(workers, [task], pool, label="reference", unit="model")[task.name]


@dataclass(frozen=True)
class Calibration:
    """What collectors and their reducer have to do.

    Each `Rank` of an engine runs every task, and sends its result to a `Reduction`.
    """

    engine: EngineSpec
    corpus: Corpus
    settings: Settings
    journal: Path
    manifest: dict[str, Any]

    @property
    def folder(self) -> Path:
        """Where the statistics and the sampled rows go."""
        return self.journal / "stats"

    @property
    def totals(self) -> Path:
        """Where the reducer saves what it has merged so far."""
        return self.journal / "totals.npz"

    @property
    def reduction_arguments(self) -> tuple[Any, ...]:
        momentum = self.settings.calibrate.ema_momentum
        return self.engine.taps, self.engine.ranks, momentum, self.totals

    def run_chunks(
        self, workers: Workers, merged: int, execute: Callable[[Sequence[Task], Done], None]
    ) -> None:
        """Have `execute` run a task for each chunk after the first `merged`."""
        chunks = self.corpus.chunks
        if merged:
            log.info("Going on after %d of %d chunks.", merged, len(chunks))
        tasks = [
            Task(
                f"calibrate chunk {chunk.number}",
                Rank.collect,
                (chunk, sampling(self.settings, self.corpus, chunk)),
                chunk.tokens,
            )
            for chunk in chunks[merged:]
        ]
        done = sum(chunk.tokens for chunk in chunks[:merged])
        with progress(workers, "calibrate", self.corpus.tokens, "tokens", done) as bar:
            execute(tasks, lambda task, _: bar.advance(task.size))


def sampling(settings: Settings, corpus: Corpus, chunk: Chunk) -> Sampling:
    """What to keep from a chunk. The sampled chunks share the rows equally."""
    options, sampled = settings.calibrate, corpus.row_chunks

    def share(rows: int) -> int:
        return math.ceil(rows / len(sampled)) if chunk.number in sampled else 0

    return Sampling(
        first_rows=share(FIRST_ROWS),
        later_rows=share(options.sampled_rows),
        seed=settings.seed,
        fraction=options.fraction,
        stride=options.percentile_stride,
        expert_rows=share(options.expert_rows),
    )
