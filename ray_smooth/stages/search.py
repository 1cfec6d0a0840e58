"""The search stage: chooses each site's scales, in shards of a few layers."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ray_smooth.checkpoint.weights import Weights
from ray_smooth.errors import SmoothError
from ray_smooth.plan.policy import PlannedSite
from ray_smooth.plan.site import Tap
from ray_smooth.run.job import Job
from ray_smooth.run.journal import Journal
from ray_smooth.run.output import Output, saved_inputs
from ray_smooth.scales.quantizers import Scheme
from ray_smooth.search.batches import shards
from ray_smooth.search.choose import search_sites
from ray_smooth.search.inputs import SearchData
from ray_smooth.search.results import SiteResult, load_results, save_results
from ray_smooth.settings import schema
from ray_smooth.stages.calibrate import Calibrate
from ray_smooth.stages.tasks import Pool, Stage, Task, Workers, run_tasks
from ray_smooth.stats.rows import RowReader
from ray_smooth.stats.store import read_channels, read_manifest
from ray_smooth.utils.records import digest

log = logging.getLogger(__name__)

_SURVEY = {"mode": "grid", "min": 0.0, "max": 1.0, "steps": 11}
_SURVEY_ROWS = 256


class Search(Stage):
    name = "search"

    def __init__(self, job: Job, output: Output, stats: Calibrate) -> None:
        self._job, self._output, self.stats = job, output, stats
        self.notes: list[str] = []

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """All that the scales depend on, and so the smoothed model."""
        job = self._job
        inputs = self.stats.inputs | {
            "model": job.weights.shards.stamp(),
            "statistics": digest(self.stats.inputs),
            "smooth": digest([_spelt_out(planned) for planned in job.plan.applied]),
            "search": job.settings.search.model_dump(),
            "quant": job.settings.quant.model_dump(exclude={"ignore"}),
        }
        if job.imported and job.imported.scales:
            inputs["scales"] = job.imported.scales_digest
        return inputs

    @cached_property
    def quantized_inputs(self) -> dict[str, Any]:
        """All that the quantized smoothed model depends on."""
        ignored = [projection.module for projection in self._job.selection.ignored]
        return self.inputs | {"quant.ignore": digest(ignored)}

    def is_wanted(self) -> bool:
        return self._job.settings.stage != "calibrate"

    def is_goal(self) -> bool:
        return self.is_wanted() and not self._job.publishes and not self._job.held_out

    def is_saved(self) -> bool:
        return self._output.scales.is_file() and saved_inputs(self._output.winners) == self.inputs

    def needs(self) -> list[Stage]:
        return [self.stats] if self.stats.is_wanted() else []

    def run(self, workers: Workers) -> None:
        job, journal = self._job, self._output.journal("search", self.inputs)
        found = dict(job.imported.scales) if job.imported else {}
        survey: list[SiteResult] = []
        if left := [planned for planned in job.plan.applied if planned.site.name not in found]:
            searched, survey = self._search(workers, left, journal)
            found |= {result.site: result for result in searched}
        ordered = [found[site.name] for site in job.sites]
        save_results(self._output.root, ordered, self.inputs, survey)
        self._output.write_plan(job.plan)
        journal.discard()

    def _search(
        self, workers: Workers, applied: Sequence[PlannedSite], journal: Journal
    ) -> tuple[list[SiteResult], list[SiteResult]]:
        """Each site's result, and a grid of alphas on a few of the sites."""
        job, folder = self._job, self.stats.folder
        manifest = read_manifest(folder)
        if manifest["weights"] != job.weights.shards.sample_digest():
            note = f"{folder} was collected on other weights, so the scales may fit badly."
            log.warning(note)
            self.notes.append(note)
        taps = {tap.name: tap for tap in job.plan.taps}

        def task(name: str, function: Any, some: Sequence[PlannedSite], size: int) -> Task:
            own = {tap: taps[tap] for planned in some for tap in planned.site.taps}
            return Task(name, function, (some, own, journal.folder / name), size)

        searches = [
            task(_shard_name(shard), Searcher.search, shard, len(shard))
            for shard in shards(applied, job.weights.shapes)
        ]
        sample = self._to_survey(applied) if manifest["row_chunks"] else []
        surveys = [task("survey alphas", Searcher.survey, sample, 0)] if sample else []
        searcher = Searcher(job.weights, folder, job.settings.search, job.selection.scheme)
        pool = Pool(job.settings.cluster.searchers, job.depth, job.worker_memory, gpu=True)
        run_tasks(
            workers,
            searcher,
            searches + surveys,
            pool,
            label="search",
            unit="sites",
            journal=journal,
        )

        def results(tasks: Sequence[Task]) -> list[SiteResult]:
            return [one for task in tasks for one in load_results(journal.folder / task.name)]

        return results(searches), results(surveys)

    def _to_survey(self, applied: Sequence[PlannedSite]) -> list[PlannedSite]:
        """A middle site of each applier for which the search itself tries no grid of alphas."""
        mode, scheme = self._job.settings.search.mode, self._job.selection.scheme
        on_grid = mode == "grid" or (mode == "solve" and not scheme.integer)
        by_applier: dict[str, list[PlannedSite]] = {}
        for planned in applied:
            searched = planned.site.kind == "logits" and mode != "fixed"
            if planned.alpha is not None or not (on_grid or searched):
                by_applier.setdefault(planned.site.applier, []).append(replace(planned, alpha=None))
        return [some[len(some) // 2] for some in by_applier.values()]


@dataclass(frozen=True)
class Searcher:
    """Searches a shard from the weights and the saved statistics, reading only its own layers."""

    weights: Weights
    stats: Path
    options: schema.Search
    scheme: Scheme

    def search(
        self,
        applied: Sequence[PlannedSite],
        taps: Mapping[str, Tap],
        folder: Path,
        device: torch.device,
    ) -> None:
        data = self._data(taps, device)
        results = search_sites(applied, data, self.weights.shapes, self.options, self.scheme)
        if not read_manifest(self.stats)["row_chunks"]:
            results = [_unmeasured(result) for result in results]
        save_results(folder, results, {})

    def survey(
        self,
        applied: Sequence[PlannedSite],
        taps: Mapping[str, Tap],
        folder: Path,
        device: torch.device,
    ) -> None:
        """Try a grid of alphas on each site alone, for the report. Nothing of it is applied."""
        full, options = self._data(taps, device), self.options.model_copy(update=_SURVEY)
        data = replace(full, rows=lambda tap, _: full.rows(tap, _SURVEY_ROWS))
        shapes = self.weights.shapes
        results = [search_sites([one], data, shapes, options, self.scheme)[0] for one in applied]
        save_results(folder, results, {})

    def _data(self, taps: Mapping[str, Tap], device: torch.device) -> SearchData:
        manifest, stats = read_manifest(self.stats), read_channels(self.stats, taps)
        for name, tap in taps.items():
            if name not in stats or stats[name].absmax.shape != (tap.width,):
                raise SmoothError(f"{self.stats} is damaged: it lacks {name}. Calibrate again.")
        rows = RowReader(
            self.stats, manifest["row_chunks"], manifest["ranks"], manifest["expert_rows"]
        )
        return SearchData(taps, stats, rows.read, self.weights.read, device)


def _shard_name(shard: Sequence[PlannedSite]) -> str:
    first, last = shard[0].site.layer, shard[-1].site.layer
    return f"search {first.name}" if first == last else f"search {first.name} to {last.index}"


def _unmeasured(result: SiteResult) -> SiteResult:
    return replace(result, candidates=tuple(replace(c, loss=math.nan) for c in result.candidates))


def _spelt_out(planned: PlannedSite) -> list[Any]:
    """A planned site as plain values, so that its digest outlives changes to the classes."""
    site, ties = planned.site, planned.site.ties
    slices = [
        [
            p.tensor,
            p.axis,
            p.offset,
            p.scored,
            p.span.start,
            p.span.size,
            p.span.blocks,
            p.span.stride,
        ]
        for p in site.slices
    ]
    rope = [ties.rope.size, ties.rope.neighbours] if ties and ties.rope else None
    return [site.name, planned.alpha, slices, ties and [ties.groups, ties.head_dim, rope]]
