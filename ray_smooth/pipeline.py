"""The whole job. Each stage is one file in stages/, and a saved stage is not repeated."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ray_smooth.actors.survey import find_gpus
from ray_smooth.actors.workers import RayWorkers
from ray_smooth.checkpoint.legacy import as_safetensors
from ray_smooth.checkpoint.source import Source
from ray_smooth.remote.destination import Destination
from ray_smooth.remote.download import RemoteModel, download_data
from ray_smooth.remote.upload import Upload
from ray_smooth.report.finished import FinishedRun, History
from ray_smooth.report.needs import check_disk, disk, needs
from ray_smooth.report.plan import data_lines, plan_table
from ray_smooth.report.public import public_pages
from ray_smooth.report.summary import Result, conclude
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.ownership import refuse_foreign
from ray_smooth.run.prepare import prepare
from ray_smooth.run.resume import refuse_conflicts, stages_left
from ray_smooth.settings.schema import Settings
from ray_smooth.settings.urls import is_url
from ray_smooth.stages import rotate
from ray_smooth.stages.calibrate import Calibrate, sweep_folder, with_saved_rows
from ray_smooth.stages.check import Check
from ray_smooth.stages.convert import Convert
from ray_smooth.stages.evaluate import Evaluate, Rival
from ray_smooth.stages.publish import Publish
from ray_smooth.stages.round import Round
from ray_smooth.stages.search import Search
from ray_smooth.stages.sensitivity import Sensitivity
from ray_smooth.stages.serve import Serve
from ray_smooth.stages.target import Target
from ray_smooth.stages.tasks import Stage, Workers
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
    shared: Shared | None = None,
    records: Sequence[Any] | None = None,
) -> Result:
    """Check the job, lock its folders and run its stages. A model at a URL has no `source` yet."""
    destination = Destination(settings) if settings.upload_to else None
    with ExitStack() as stack:
        downloads = _downloads(settings, shared, stack)
        copies = {url: download_data(url, downloads) for url in _text_urls(settings)}
        root = shared.calibration.parent if shared and shared.calibration else settings.output_dir
        clock = Output(root).clock() if root else None
        plan = partial(prepare, records=records, copies=copies, clock=clock)
        source = source or _remote_source(settings, downloads, partial(plan, settings), stack)
        output = Output(settings.output_dir, source.folder) if settings.output_dir else None
        if source.legacy_shards():
            stack.enter_context(output.locked() if output else nullcontext())
            converted = (
                output.converted if output else stack.enter_context(scratch("bin")) / "model"
            )
            source = stack.enter_context(as_safetensors(source, converted))
        job = plan(settings, source)
        for note in job.notes:
            log.warning(note)
        if not root or output is None or settings.stage == "plan":
            return _dry_run(job, output)
        if job.corpus and not source.has_weights():
            job.engine()  # refuse a bad choice before the download
        stack.enter_context(output.locked())
        output.refuse_foreign_folders()
        Output(root).keep_clock(job.texts.clock)
        upload = Upload(destination, output, job) if destination else None
        shared, history = shared or stack.enter_context(sharing()), History(output.root.name)
        unrotated = None
        if rotate.needs_twin(job):
            output.claim_unrotated()
            twin = partial(plan, rotate.twin_settings(settings, output), source)
            unrotated = partial(_unrotated, twin, shared, history)
        finished = _run_job(job, output, shared, history, stack, unrotated)
        result = conclude(finished, history)
        if upload:
            upload.send(finished.published(), public_pages(finished, result.summary))
        return result


def _run_job(
    job: Job,
    output: Output,
    shared: Shared,
    history: History,
    stack: ExitStack,
    unrotated: Rival | None = None,
) -> FinishedRun:
    store = output
    if job.rotation:
        job = _rotated(job, output, shared, history, stack)
    if job.picks_rows:
        job = with_saved_rows(job, output)
    if shared.calibration and job.corpus:
        store = Output(sweep_folder(job, shared.calibration), job.source.folder)
        stack.enter_context(store.locked())
    return _flow(job, output, store, shared, history, unrotated)


def _unrotated(plan: Callable[[], Job], shared: Shared, history: History) -> Record | None:
    """Run the job that a rotated one must not lose to, and return its figures."""
    log.info("Comparing with the same job without its rotation.")
    job, own = plan(), History(history.run)
    output = Output(str(job.settings.output_dir))
    with ExitStack() as stack:
        stack.enter_context(output.locked())
        output.refuse_foreign_folders()
        figures = _run_job(job, output, shared, own, stack).evaluation.record()
    history.times["unrotated"] = {
        "seconds": round(sum(stage["seconds"] for stage in own.times.values()), 2),
        "reused": all(stage["reused"] for stage in own.times.values()),
    }
    return figures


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
        plan(headers)
    return model.download(downloads)


def _rotated(job: Job, output: Output, shared: Shared, history: History, stack: ExitStack) -> Job:
    """Run the stage that comes before all others. Returns the job on the rotated model."""
    store = output
    if shared.calibration:
        store = Output(rotate.sweep_folder(job, shared.calibration), job.source.folder)
        stack.enter_context(store.locked())
    stage = rotate.Rotate(job, store)  # weights -> rotated/
    refuse_foreign(stage.files())
    if not stage.is_saved():
        if job.corpus:
            job.engine()  # refuses an engine that cannot run
        if not job.settings.overwrite:
            refuse_conflicts([stage], [stage])
        if not stage.has_shards:
            check_disk(store.root, job.size - store.staged_size())
        _begin(shared.workers, history.run, job, output, output.stats.folder)
    _run_stages([stage], shared.workers, history)
    store.discard_journals([stage.name])
    history.notes += stage.notes
    return stage.rotated_job()


def _flow(
    job: Job,
    output: Output,
    store: Output,
    shared: Shared,
    history: History,
    unrotated: Rival | None,
) -> FinishedRun:
    """The stages in their order. `store` holds the statistics, and differs only in a sweep."""
    stats = Calibrate(job, store)  # weights + text -> stats/
    scales = Search(job, output, stats)  # stats -> scales.safetensors
    levels = Round(job, output, scales)  # stats + scales -> levels/, for 4 bits or GPTQ
    target = Target(job, output, levels)  # levels + text -> the modules that get more bits
    shards = Convert(job, output, target)  # weights + scales + levels -> gated shards
    evaluation = Evaluate(job, output, shards, shared.baselines, unrotated)  # + text -> figures
    blame = Sensitivity(job, output, target, evaluation)  # the same -> each block's part of them
    check = Check(job, output, evaluation, shards)  # scales + text -> the same model, or an error
    publication = Publish(job, output, shards, check)  # gated shards -> model/, quantized/
    server = Serve(job, output, target, evaluation, publication)  # quantized/ -> vLLM's figures

    stages = [stats, scales, levels, target, evaluation, blame, shards, check, publication, server]
    ours = [output.plan, output.summary, *([output.report] if job.settings.stage == "all" else [])]
    refuse_foreign(ours + [path for stage in stages if stage.is_wanted() for path in stage.files()])
    left = stages_left(stages)
    if stats in left and job.corpus:
        job.engine()  # refuses an engine that cannot run
    if not job.settings.overwrite:
        refuse_conflicts(stages, left)
    if left:
        folders = [result.folder.name for result in shards.missing()] if shards in left else []
        folders += [name for name, stage in (("stats", stats), ("levels", levels)) if stage in left]
        staged = sum(place.staged_size() for place in {output, store})
        check_disk(output.root, sum(disk(job, folders).values()) - staged)
        output.write_architecture(job.discovered)
        _begin(shared.workers, history.run, job, output, stats.folder)
    _run_stages(stages, shared.workers, history)
    if store is not output:
        output.link_stats(stats.folder)
    for place in {output, store}:
        done = [stage.name for stage in stages if stage.is_wanted() and stage.is_saved()]
        place.discard_journals([*done, "publish"])
    return FinishedRun(
        job, output, stats, scales, levels, target, evaluation, blame, shards, publication, server
    )


def _begin(workers: Workers, run: str, job: Job, output: Output, stats: Path) -> None:
    """Start the workers, and check that every node sees what they will read and write."""
    workers.begin(run, job.settings.cluster)
    files = [job.source.folder / name for name in ("config.json", *job.weights.shards.files)]
    files += [path for path in stats.glob("*.*") if path.is_file()]
    workers.check_storage({path: path.stat().st_size for path in files}, output.root)


def _run_stages(stages: Sequence[Stage], workers: Workers, history: History) -> None:
    """Run the stages that are left."""
    for stage in stages:
        if not stage.is_wanted():
            continue
        entry = history.times.setdefault(stage.name, {"seconds": 0.0, "reused": True})
        if stage in stages_left(stages):
            start, retries = time.monotonic(), workers.retries
            stage.run(workers)
            history.retries += workers.retries - retries
            entry["seconds"] = round(entry["seconds"] + time.monotonic() - start, 2)
            entry["reused"] = False
        stage.enforce()


def _dry_run(job: Job, output: Output | None) -> Result:
    sections, summary = (
        [plan_table(job.plan), needs(job, find_gpus(job.settings.cluster))],
        {"plan": job.plan.record()},
    )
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
