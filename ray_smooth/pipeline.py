"""The whole job: plan, calibrate, search, convert, evaluate. A saved stage is not repeated."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ray_smooth.actors import preflight, stages
from ray_smooth.actors.calibration import calibrate
from ray_smooth.actors.session import Pool, Session
from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.legacy import as_safetensors
from ray_smooth.checkpoint.source import Source
from ray_smooth.config import Settings
from ray_smooth.errors import GateError, SmoothError
from ray_smooth.job import Job, prepare
from ray_smooth.output import Output
from ray_smooth.plan import sizes
from ray_smooth.quality.evaluate import SMOOTHED, VARIANTS, Evaluation
from ray_smooth.report.needs import disk, needs
from ray_smooth.report.plan import plan_record, plan_table
from ray_smooth.report.summary import Result, conclude
from ray_smooth.search.results import save_outcomes
from ray_smooth.search.saved import SavedSearch
from ray_smooth.staging import Staging
from ray_smooth.stats.recorder import NonFiniteActivation
from ray_smooth.stats.store import read_manifest, save_stats
from ray_smooth.storage import digest, read_record, remove_unfinished, write_record
from ray_smooth.todo import Todo

log = logging.getLogger(__name__)


@dataclass
class Shared:
    """What several runs have in common: one Ray, and in a sweep its statistics and baselines."""

    session: Session
    calibration: Path | None = None
    baselines: dict[str, Any] = field(default_factory=dict)


@contextmanager
def sharing(calibration: Path | None = None) -> Iterator[Shared]:
    with Session() as session:
        yield Shared(session, calibration)


def run(settings: Settings, source: Source, shared: Shared | None = None) -> Result:
    output = Output(settings.output_dir, source.folder) if settings.output_dir else None
    with ExitStack() as stack:
        if source.legacy_shards():
            stack.enter_context(output.locked() if output else nullcontext())
            source = stack.enter_context(
                as_safetensors(source, output.converted if output else None)
            )
        job = prepare(settings, source)
        for note in job.notes:
            log.warning(note)
        if output is None or settings.stage == "plan":
            return _dry_run(job, output)
        if job.corpus and not source.has_weights():
            job.engine()  # refuse a bad choice before the download
        stack.enter_context(output.locked())
        shared, store = shared or stack.enter_context(sharing()), output
        if shared.calibration and job.corpus:
            store = Output(
                shared.calibration / digest([job.stats_inputs, job.tap_widths]), source.folder
            )
            stack.enter_context(store.locked())
        return _Run(job, output, store, shared).execute()


def _dry_run(job: Job, output: Output | None) -> Result:
    text = f"{plan_table(job.plan)}\n\n{needs(job)}"
    # plan.json must go on describing the scales and the model that are already there.
    if output and not output.winners.exists() and not output.model.folder.exists():
        with output.locked():
            write_record(output.plan, plan_record(job.plan))
    return Result(None, None, {"plan": plan_record(job.plan)}, text)


class _Run:
    """`store` is the output that holds the statistics. It is another one in a sweep."""

    def __init__(self, job: Job, output: Output, store: Output, shared: Shared) -> None:
        self.job, self.output, self.store, self.settings = job, output, store, job.settings
        self.session, self.baselines = shared.session, shared.baselines
        self.todo = Todo(job, output, store)
        self.stats = self.todo.stats
        self.notes = list(job.notes)
        self.counters: dict[str, int] = {}

    def execute(self) -> Result:
        times = {stage: {"seconds": 0.0, "reused": True} for stage in self.todo.wanted}
        if self.todo.left:
            self._preflight()
        for stage in self.todo.wanted:
            if stage in self.todo.left:
                start = time.monotonic()
                getattr(self, f"_{stage}")()
                times[stage] = {"seconds": round(time.monotonic() - start, 2), "reused": False}
            if stage == "evaluate":
                self._enforce_limit()
        if self.store is not self.output:
            self.output.link_stats(self.stats)
        retries = int(self.session.metrics.get("retries")) if self.todo.left else 0
        return conclude(self.todo, times, self.notes, self.counters | {"retries": retries})

    def _preflight(self) -> None:
        job, output = self.job, self.output
        staged = sum(place.staged_size() for place in {output, self.store})
        folders = [result.folder.name for result in self.todo.checkpoints]
        folders += ["stats"] * ("calibrate" in self.todo.left)
        preflight.check_disk(output.root, sum(disk(job, folders).values()) - staged)
        self.session.begin(output.root.name, self.settings.cluster)
        files = [job.source.folder / name for name in ("config.json", *job.checkpoint.files)]
        files += [path for path in self.stats.glob("*.*") if path.is_file()]
        lengths = {path: path.stat().st_size for path in files}
        preflight.check_nodes(lengths, output.root, self.settings.cluster.timeout_seconds)

    def _pool(self, wanted: int | None, gpu: bool) -> Pool:
        return Pool(wanted, max(len(self.job.layout.layers), 1), self._worker_memory, gpu)

    @cached_property
    def _worker_memory(self) -> int:
        """The same for each stage, so that one pool serves them all."""
        plan, shapes = self.job.plan, self.job.shapes
        tensors = max(sizes.searcher_memory(plan, shapes), sizes.converter_memory(plan, shapes))
        return sizes.LIBRARIES + tensors

    def _calibrate(self) -> None:
        job = self.job
        manifest: dict[str, Any] = {
            "inputs": job.stats_inputs,
            "weights": job.checkpoint.sample_digest(),
            "taps": job.tap_widths,
        }
        if job.given and job.given.imported:
            imported = job.given.imported
            manifest |= {"engine": "AngelSlim", "ranks": 1, "tokens": 0, "chunks": 0}
            manifest |= {"row_chunks": [], "expert_rows": False}
            manifest["taps"] = {name: len(tap.absmax) for name, tap in imported.items()}
            journal = self.store.journal("calibrate", manifest, "stats")
            save_stats(journal.folder / "stats", imported, manifest)
        else:
            engine, corpus = job.engine(), job.corpus
            assert corpus
            manifest |= {"engine": engine.name, "ranks": engine.ranks, "tokens": corpus.tokens}
            manifest |= {"chunks": len(corpus.chunks), "row_chunks": corpus.row_chunks}
            manifest["expert_rows"] = engine.expert_rows
            journal = self.store.journal("calibrate", manifest, "stats")
            log.info("Loading the model in %s.", engine.name)
            try:
                messages = calibrate(self.session, engine, corpus, self.settings, journal, manifest)
            except NonFiniteActivation:
                writer.check_weights(job.checkpoint)
                raise
            self.counters["messages"] = messages
        remove_unfinished(journal.folder / "stats")
        self.store.stats.publish(journal.folder / "stats")
        journal.discard()

    def _search(self) -> None:
        job, journal = self.job, self.output.journal("search", self.job.search_inputs)
        found = dict(job.given.scales) if job.given else {}
        survey: list[Any] = []
        if steps := [step for step in job.plan.steps if step.site.name not in found]:
            if read_manifest(self.stats)["weights"] != job.checkpoint.sample_digest():
                note = f"{self.stats} was collected on other weights, so the scales may fit badly."
                log.warning(note)
                self.notes.append(note)
            taps, scheme = {tap.name: tap for tap in job.plan.taps}, job.selection.scheme
            stage = SavedSearch(job.checkpoint, self.stats, self.settings.search, scheme, taps)
            pool = self._pool(self.settings.cluster.searchers, gpu=True)
            outcomes, survey = stages.search(self.session, stage, steps, journal, pool)
            found |= {outcome.site: outcome for outcome in outcomes}
        ordered = [found[site.name] for site in job.sites]
        save_outcomes(self.output.root, ordered, job.search_inputs, survey)
        write_record(self.output.plan, plan_record(job.plan))
        journal.discard()

    def _convert(self) -> None:
        staging = Staging(self.job, self.output, self.todo.checkpoints, self.stats)
        pool = self._pool(self.settings.cluster.converters, gpu=False)
        layers, journal = list(self.job.plan.by_layer()), staging.journal
        try:
            errors = stages.convert(self.session, staging.conversion(), layers, journal, pool)
        except GateError:
            journal.discard()
            raise
        staging.publish(errors)

    def _evaluate(self) -> None:
        job, layout = self.job, self.job.layout
        assert job.held_out
        stage = Evaluation.of(job, self.output.scales, self.stats)
        pool = self._pool(self.settings.cluster.searchers, gpu=True)
        # A pool of its own only where the workers' share would not do.
        if (memory := sizes.evaluator_memory(layout.layers, job.shapes)) > max(pool.memory, 2**31):
            pool = replace(pool, most=len(VARIANTS), memory=sizes.LIBRARIES + memory)
        models = stages.evaluate(self.session, stage, self.baselines, pool)
        record = {"tokens": job.held_out.tokens, "text": job.held_out.origin, **models}
        record["digest"] = job.held_out.digest()
        write_record(self.output.evaluation, {"inputs": job.evaluation_inputs, **record})

    def _enforce_limit(self) -> None:
        limit, kl = (
            self.settings.evaluate.max_kl,
            read_record(self.output.evaluation)[SMOOTHED]["kl"],
        )
        if limit and kl > limit:
            raise SmoothError(
                f"The quantized smoothed model's KL divergence is {kl:.4g}, above "
                f"evaluate.max_kl={limit:g}, so this run published no checkpoint. "
                f"{self.output.evaluation} has the figures."
            )
