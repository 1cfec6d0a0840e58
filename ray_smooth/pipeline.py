"""The whole job. Each stage is one file in stages/, and a saved stage is not repeated."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ray_smooth.actors.survey import find_gpus
from ray_smooth.actors.workers import RayWorkers
from ray_smooth.checkpoint.legacy import as_safetensors
from ray_smooth.checkpoint.source import Source
from ray_smooth.corpus.load import Texts
from ray_smooth.remote.destination import Destination
from ray_smooth.remote.download import RemoteModel, download_data
from ray_smooth.remote.hub import HubUpload, hub_repo
from ray_smooth.remote.upload import Upload
from ray_smooth.report.disk import check_disk, disk
from ray_smooth.report.finished import FinishedRun
from ray_smooth.report.needs import as_planned, needs
from ray_smooth.report.plan import data_lines, plan_table
from ray_smooth.report.public import public_pages
from ray_smooth.report.summary import Result, conclude
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.ownership import refuse_foreign
from ray_smooth.run.prepare import prepare
from ray_smooth.settings.schema import Settings
from ray_smooth.settings.urls import is_hub, is_url
from ray_smooth.stages import generate, rotate
from ray_smooth.stages.calibrate import Calibrate, sweep_folder, with_saved_choices
from ray_smooth.stages.check import Check
from ray_smooth.stages.compare import Compare
from ray_smooth.stages.convert import Convert
from ray_smooth.stages.evaluate import Evaluate, Twin
from ray_smooth.stages.publish import Publish
from ray_smooth.stages.round import Round
from ray_smooth.stages.search import Search
from ray_smooth.stages.sensitivity import Sensitivity
from ray_smooth.stages.serve import Serve
from ray_smooth.stages.stage import Stage, refuse_conflicts, stages_left
from ray_smooth.stages.target import Target
from ray_smooth.stages.tasks import Workers
from ray_smooth.stages.walking import WalkingStage, walk_together
from ray_smooth.utils.notes import collecting, note
from ray_smooth.utils.records import Record
from ray_smooth.utils.scratch import scratch

log = logging.getLogger(__name__)


@dataclass
class Shared:
    """What several runs have in common: the workers, and in a sweep statistics and baselines."""

    workers: Workers
    calibration: Path | None = None
    baselines: dict[str, Any] = field(default_factory=dict)


@contextmanager
def sharing(calibration: Path | None = None) -> Iterator[Shared]:
    with RayWorkers() as workers:
        yield Shared(workers, calibration)


def run(
    settings: Settings,
    source: Source | None,
    notes: Sequence[str],
    shared: Shared | None = None,
    records: Sequence[Any] | None = None,
) -> Result:
    """Check the job, lock its folders and run its stages.

    A model at a URL has no `source` yet. `notes` is the list that the caller is `collecting`.
    """
    uploader = _uploader(settings)
    with ExitStack() as stack:
        downloads = _downloads(settings, shared, stack)
        copies = {url: download_data(url, downloads) for url in _text_urls(settings)}
        root = shared.calibration.parent if shared and shared.calibration else settings.output_dir
        clock = Output(root).clock() if root else None
        plan = partial(prepare, records=records, copies=copies, clock=clock)
        source = source or _remote_source(settings, downloads, partial(plan, settings), stack)
        output = Output(settings.output_dir, source.folder) if settings.output_dir else None
        given = source
        if source.legacy_shards():
            stack.enter_context(output.locked() if output else nullcontext())
            converted = (
                output.converted if output else stack.enter_context(scratch("bin")) / "model"
            )
            source = stack.enter_context(as_safetensors(source, converted))
        job = replace(plan(settings, source), given=given)
        if not root or output is None or settings.stage == "plan":
            return _dry_run(job, output)
        if job.corpus and not source.has_weights():
            job.engine()  # refuse a bad choice before the download
        stack.enter_context(output.locked())  # until the workers have ended
        runner = _Runner(output, shared or stack.enter_context(sharing()), stack, output.root.name)
        Output(root).keep_clock(job.texts.clock)
        upload = uploader(output, job) if uploader else None
        job, unrotated = runner.with_own_text(job), None
        if rotate.needs_twin(job):
            output.claim_unrotated()
            twin = partial(plan, rotate.twin_settings(settings, output), source)
            unrotated = partial(runner.run_twin, twin, job.texts)
        finished = runner.run(job, unrotated)
        result = conclude(finished, notes)
        if upload:
            upload.send(finished.files(), public_pages(finished, result.summary))
        return result


class _Runner:
    """Runs one job's stages. `stack` holds the locks of its folders. The dashboard shows `name`."""

    def __init__(self, output: Output, shared: Shared, stack: ExitStack, name: str) -> None:
        self._output, self._shared, self._stack, self._name = output, shared, stack, name
        self._times: dict[str, dict[str, Any]] = {}
        self._retries = 0
        stack.enter_context(output.locked())
        output.refuse_foreign_folders()

    def run(self, job: Job, unrotated: Twin | None = None) -> FinishedRun:
        """The stages in their order."""
        output, baselines = self._output, self._shared.baselines
        job = self._rotated(job) if job.rotation else job
        job = with_saved_choices(job, output)
        store = self._store(job, sweep_folder) if job.corpus else output

        stats = Calibrate(job, store)  # weights + text -> stats/
        scales = Search(job, output, stats)  # stats -> scales.safetensors
        levels = Round(job, output, scales)  # stats + scales -> levels/, for 4 bits or GPTQ
        target = Target(job, output, levels)  # levels + text -> the modules that get more bits
        shards = Convert(job, output, target)  # weights + scales + levels -> gated shards
        figures = Evaluate(job, output, shards, baselines, unrotated)  # + text -> what is lost
        blame = Sensitivity(job, output, target, figures)  # the same -> each block's part of that
        compared = Compare(job, output, figures)  # other exports + text -> what they lose
        check = Check(job, output, shards)  # scales + text -> the same model, or an error
        publish = Publish(job, output, shards, check)  # gated shards -> model/, quantized/
        server = Serve(job, output, target, figures, publish)  # quantized/ -> vLLM's figures

        making: list[Stage] = [stats, scales, levels, target, figures, blame, shards, check]
        stages = [*making, publish, server, compared]
        pages = [output.report] if job.settings.stage == "all" else []
        refuse_foreign([output.plan, output.summary, *pages])
        if left := self._left(job, stages, calibrates=stats):
            folders = [result.folder.name for result in shards.missing()] if shards in left else []
            folders += [name for name, one in (("stats", stats), ("levels", levels)) if one in left]
            staged = sum(place.staged_size() for place in {output, store})
            check_disk(output.root, sum(disk(job, folders).values()) - staged)
            output.write_architecture(job.discovered)
            self._begin(job, stats.folder)
        self._run_stages(stages, store, walks=[(scales, levels), (figures, shards, check)])
        if store is not output:
            output.link_stats(stats.folder)
        results = stats, scales, levels, target, figures, blame, compared, shards, server
        return FinishedRun(job, output, *results, self._times, self._retries)

    def run_twin(self, plan: Callable[[], Job], texts: Texts) -> Record | None:
        """Run the job that a rotated one must not lose to, and return its figures."""
        log.info("Comparing with the same job without its rotation.")
        with ExitStack() as stack, collecting(silent=True):
            twin = _Runner(Output(self._output.unrotated), self._shared, stack, self._name)
            finished = twin.run(plan().with_texts(texts))
        self._times["unrotated"] = {
            "seconds": round(sum(stage["seconds"] for stage in finished.times.values()), 2),
            "reused": all(stage["reused"] for stage in finished.times.values()),
        }
        return finished.evaluation.figures()

    def with_own_text(self, job: Job) -> Job:
        """Have the model write what the job's text lacks. Returns the job with its whole text."""
        if not job.texts.prompts:
            return job
        store = self._store(job, generate.sweep_folder)
        stage = generate.Generate(job, self._output, store)  # weights + prompts -> generated.json
        if self._left(job, [stage], calibrates=stage):
            self._begin(job, self._output.stats.folder)
        self._run_stages([stage], store)
        return stage.finished_job()

    def _rotated(self, job: Job) -> Job:
        """Rotate the weights before anything reads them. Returns the job on the rotated model."""
        store = self._store(job, rotate.sweep_folder)
        stage = rotate.Rotate(job, store)  # weights -> rotated/
        if self._left(job, [stage], calibrates=stage):
            if not stage.saved.load():
                check_disk(store.root, job.size - store.staged_size())
            self._begin(job, self._output.stats.folder)
        self._run_stages([stage], store)
        return stage.rotated_job()

    def _store(self, job: Job, in_sweep: Callable[[Job, Path], Path]) -> Output:
        """The folder for a result that the runs of a sweep share, or else this run's own."""
        if not self._shared.calibration:
            return self._output
        store = Output(in_sweep(job, self._shared.calibration), job.source.folder)
        self._stack.enter_context(store.locked())
        return store

    def _left(self, job: Job, stages: Sequence[Stage], calibrates: Stage) -> list[Stage]:
        """The stages that are left. Raises if they cannot run, or may not replace what is there.

        If `calibrates` is among them, the run will need its engine.
        """
        refuse_foreign(path for stage in stages if stage.is_wanted() for path in stage.files())
        left = stages_left(stages)
        if calibrates in left and job.corpus:
            job.engine()
        if not job.settings.overwrite:
            refuse_conflicts(stages, left)
        return left

    def _begin(self, job: Job, stats: Path) -> None:
        """Start the workers, and check that every node sees what they will read and write."""
        workers = self._shared.workers
        workers.begin(self._name, job.settings.cluster)
        files = [job.source.folder / name for name in ("config.json", *job.weights.shards.files)]
        files += [path for path in stats.glob("*.*") if path.is_file()]
        workers.check_storage({path: path.stat().st_size for path in files}, self._output.root)

    def _run_stages(
        self, stages: Sequence[Stage], store: Output, walks: Sequence[Sequence[WalkingStage]] = ()
    ) -> None:
        """Run those that are left. The stages in each of `walks` read the model together."""
        wanted = [stage for stage in stages if stage.is_wanted()]
        for stage in wanted:
            self._times.setdefault(stage.name, {"seconds": 0.0, "reused": True})
        for stage in wanted:
            if stage in (left := stages_left(stages)):
                walk = next((one for one in walks if stage in one), ())
                self._run_stage(stage, [one for one in walk if one in left])
            else:
                note(*stage.saved_notes())
            stage.enforce()
        done = [one.name for one in wanted if one.is_saved()]
        for place in {self._output, store}:
            place.discard_journals([*done, *(["check"] if "convert" in done else []), "publish"])

    def _run_stage(self, stage: Stage, walk: Sequence[WalkingStage]) -> None:
        """Run a stage and the later ones of its walk, together where they can be."""
        workers, together = (
            self._shared.workers,
            [*walk[:1], *(s for s in walk[1:] if s.can_join())],
        )
        start, retries = time.monotonic(), workers.retries
        if len(together) > 1:
            shares: dict[Stage, float] = dict(
                zip(together, walk_together(workers, together), strict=True)
            )
        else:
            with collecting(into=stage.notes):
                stage.run(workers)
            shares = {stage: 1.0}
        self._retries += workers.retries - retries
        for one, share in shares.items():
            entry = self._times[one.name]
            entry["seconds"] = round(entry["seconds"] + share * (time.monotonic() - start), 2)
            entry["reused"] = False
        for one in walk[1:]:  # a failed check is the cause of bad figures, so it comes first
            if not one.is_saved():
                self._run_stage(one, ())
            one.enforce()


def _uploader(settings: Settings) -> Callable[[Output, Job], Upload | HubUpload] | None:
    """Raises if `upload_to` is no place for the results."""
    if is_hub(settings.upload_to):
        return partial(HubUpload, hub_repo(settings))
    return partial(Upload, Destination(settings)) if settings.upload_to else None


def _text_urls(settings: Settings) -> list[str]:
    """Those that the run reads."""
    calibrates = not settings.stats and not settings.scales
    paths = (settings.data.path if calibrates else None, settings.evaluate.path)
    return [path for path in paths if path and is_url(path)]


def _downloads(settings: Settings, shared: Shared | None, stack: ExitStack) -> Path:
    """The folder for copies of what lies at URLs. A sweep's runs share one."""
    if shared and shared.calibration:
        return Output(shared.calibration.parent).downloads
    if settings.output_dir:
        return Output(settings.output_dir).downloads
    return stack.enter_context(scratch("downloads"))


def _remote_source(
    settings: Settings, downloads: Path, plan: Callable[[Source], Job], stack: ExitStack
) -> Source:
    """Download the model, once its headers have shown that the job can run."""
    assert settings.model
    model = RemoteModel(settings.model, settings.trust_remote_code)
    if not model.is_in(downloads) and model.has_safetensors:
        headers = model.download(stack.enter_context(scratch("headers")), hollow=True)
        if settings.stage == "plan":
            return headers
        with collecting(silent=True):
            plan(headers)
    return model.download(downloads)


def _dry_run(job: Job, output: Output | None) -> Result:
    job = as_planned(job, gpus := find_gpus(job.settings.cluster))
    sections = [plan_table(job.plan), needs(job, gpus)]
    summary = {"plan": job.plan.record()}
    if job.corpus:
        description = job.texts.describe()
        sections.insert(1, data_lines(description))
        summary["data"] = asdict(description)
    # plan.json must go on describing the scales and the model that are already there.
    if output and not output.winners.exists() and not output.model.folder.exists():
        with output.locked():
            output.write_architecture(job.discovered)
            output.write_plan(job.plan)
    return Result(None, None, summary, "\n\n".join(sections))
