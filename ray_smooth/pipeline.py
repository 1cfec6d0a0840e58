"""The whole job: plan, calibrate, search, convert. A saved stage is not repeated."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ray_smooth.actors.calibration import calibrate
from ray_smooth.actors.cluster import connect
from ray_smooth.actors.converter import convert
from ray_smooth.actors.searcher import search
from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.source import Source
from ray_smooth.config import Settings
from ray_smooth.errors import SmoothError
from ray_smooth.job import Job, prepare
from ray_smooth.output import Output
from ray_smooth.report import summary as summaries
from ray_smooth.report.needs import needs
from ray_smooth.report.plan import plan_record, plan_table
from ray_smooth.report.summary import Result
from ray_smooth.search.results import save_outcomes
from ray_smooth.stats.recorder import NonFiniteActivation
from ray_smooth.stats.store import read_manifest
from ray_smooth.storage import read_record, write_record

log = logging.getLogger(__name__)

_STAGES = ("calibrate", "search", "convert")


def run(settings: Settings, source: Source) -> Result:
    output = Output(settings.output_dir, source.folder) if settings.output_dir else None
    job = prepare(settings, source)
    for note in job.notes:
        log.warning(note)
    if output is None or settings.stage == "plan":
        return _dry_run(job, output)
    if job.corpus and not source.has_weights():
        job.engine()  # refuse a bad choice before the download
    with output.locked():
        return _Run(job, output).execute()


def _dry_run(job: Job, output: Output | None) -> Result:
    text = f"{plan_table(job.plan)}\n\n{needs(job)}"
    # plan.json must go on describing the scales and the model that are already there.
    if output and not output.winners.exists() and not output.model.exists():
        with output.locked():
            write_record(output.plan, plan_record(job.plan))
    return Result(None, {"plan": plan_record(job.plan)}, text)


class _Run:
    def __init__(self, job: Job, output: Output) -> None:
        self.job, self.output, self.settings = job, output, job.settings
        self.stats = job.given_stats or output.stats
        self.notes = list(job.notes)
        last = self.settings.stage
        self.stages = _STAGES[: _STAGES.index(last) + 1] if last in _STAGES else _STAGES

    def execute(self) -> Result:
        todo = self._stages_to_run()
        work: dict[str, Callable[[], None]] = {
            "calibrate": self._calibrate,
            "search": self._search,
            "convert": self._convert,
        }
        times = {stage: {"seconds": 0.0, "reused": True} for stage in self.stages}
        with ExitStack() as stack:
            if todo:
                cluster = stack.enter_context(connect(self.settings.cluster))
                self.settings = self.settings.model_copy(update={"cluster": cluster})
            for stage in todo:
                start = time.monotonic()
                work[stage]()
                times[stage] = {"seconds": round(time.monotonic() - start, 2), "reused": False}
        return self._summarize(times)

    def _has_stats(self) -> bool:
        job = self.job
        return bool(job.given_stats) or self.output.has_stats(job.stats_inputs, job.tap_widths)

    def _stages_to_run(self) -> list[str]:
        """Those after the last saved one, unless they would replace a result without leave."""
        job, output = self.job, self.output
        output.refuse_foreign_folders()
        saved = {
            "calibrate": self._has_stats(),
            "search": output.has_scales(job.search_inputs),
            "convert": output.has_model(job.search_inputs),
        }
        done = max((i + 1 for i, stage in enumerate(self.stages) if saved[stage]), default=0)
        todo = list(self.stages[done:])
        conflict = output.model_conflict(job.search_inputs)
        if "calibrate" in todo:
            job.engine()  # refuses an engine that cannot run
            conflict = conflict or output.stats_conflict(job.stats_inputs, job.tap_widths)
        if conflict and not self.settings.overwrite:
            raise SmoothError(f"{conflict}\nChoose another output_dir, or set overwrite=true.")
        return todo

    def _note(self, note: str) -> None:
        log.warning(note)
        self.notes.append(note)

    def _calibrate(self) -> None:
        job, engine = self.job, self.job.engine()
        assert job.corpus
        manifest = {
            "inputs": job.stats_inputs,
            "weights": job.checkpoint.sample_digest(),
            "engine": engine.name,
            "ranks": engine.ranks,
            "tokens": job.corpus.tokens,
            "chunks": len(job.corpus.chunks),
            "row_chunks": job.corpus.row_chunks,
            "expert_rows": engine.expert_rows,
            "taps": job.tap_widths,
        }
        log.info("Loading the model in %s, as %s.", engine.name, engine.dtype)
        try:
            with self.output.staged() as folder:
                calibrate(engine, job.corpus, self.settings, folder, manifest)
                self.output.publish_stats()
        except NonFiniteActivation:
            writer.check_weights(job.checkpoint)
            raise

    def _search(self) -> None:
        job = self.job
        if read_manifest(self.stats)["weights"] != job.checkpoint.sample_digest():
            self._note(f"{self.stats} was collected on other weights, so the scales may fit badly.")
        outcomes = search(job.plan, job.checkpoint, self.stats, self.settings)
        save_outcomes(self.output.root, outcomes, job.search_inputs)

    def _convert(self) -> None:
        job, output = self.job, self.output
        files, left_out = job.source.other_files()
        with output.staged() as folder:
            errors = convert(job.plan, job.checkpoint, output.scales, folder, self.settings.cluster)
            writer.copy_files(job.source.folder, folder, files)
            output.publish_model(
                {"inputs": job.search_inputs, "layers": errors, "left_out": left_out}
            )

    def _summarize(self, times: dict[str, dict[str, Any]]) -> Result:
        output, inputs = self.output, self.job.search_inputs
        if output.model_conflict(inputs):
            self._note(f"{output.model} is of earlier settings until stage=convert replaces it.")
        summary: dict[str, Any] = {
            "settings": self.job.settings.model_dump(mode="json"),
            "versions": summaries.versions(),
            "stages": times,
            "notes": self.notes,
        }
        if self._has_stats():
            manifest = read_manifest(self.stats)
            kept = {key: manifest.get(key) for key in ("tokens", "chunks", "messages", "engine")}
            summary["calibration"] = kept | {"reused": times["calibrate"]["reused"]}
        if output.has_scales(inputs):
            winners = read_record(output.winners)["sites"]
            summary["sites"] = summaries.search_summary(winners, len(self.job.plan.skipped))
        model = output.model if output.has_model(inputs) else None
        if model:
            gate = read_record(output.gate)
            summary |= {
                "gate": summaries.gate_summary(gate["layers"]),
                "left_out": gate["left_out"],
            }
        write_record(output.plan, plan_record(self.job.plan))
        write_record(output.summary, summary)
        return Result(model, summary, summaries.account(summary, self.stats, output.scales, model))
