"""The search stage: chooses each site's scales, in shards of a few layers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ray_smooth.checkpoint.weights import Weights
from ray_smooth.errors import GateError, SmoothError
from ray_smooth.numbers.quantizers import Scheme
from ray_smooth.plan.policy import PlannedSite
from ray_smooth.plan.site import Site, Tap
from ray_smooth.run.job import Job
from ray_smooth.run.journal import Journal
from ray_smooth.run.output import Output
from ray_smooth.run.saved import Origin, Saved
from ray_smooth.settings import schema
from ray_smooth.smoothing.activations import taps_read
from ray_smooth.smoothing.batches import shards
from ray_smooth.smoothing.choose import search_sites
from ray_smooth.smoothing.results import (
    CANDIDATES,
    SCALES,
    SearchRecord,
    SiteResult,
    load_results,
    load_scales,
    save_results,
)
from ray_smooth.smoothing.saved import SavedStats
from ray_smooth.stages.calibrate import Calibrate
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Pool, Task, Workers, run_tasks
from ray_smooth.stats.store import read_column, require_intact
from ray_smooth.utils.files import changed_files
from ray_smooth.utils.notes import note
from ray_smooth.utils.records import digest, file_digest

_SURVEY = {"mode": "grid", "min": 0.0, "max": 1.0, "steps": 11}
_SURVEY_ROWS = 256
_SCHEME_KEYS = {"activations", "weights", "kv_cache", "group_size"}


class _SavedScales(Saved[SearchRecord]):
    """Scales that the user has edited stay usable, as long as they fit the sites."""

    def __init__(self, output: Output, sites: Sequence[Site], origin: Origin) -> None:
        super().__init__(output.winners, SearchRecord, lambda: origin)
        self._output, self._sites = output, sites

    @cached_property
    def digest(self) -> str | None:
        return file_digest(self._output.scales) if self.load() else None

    @cached_property
    def edited(self) -> list[str]:
        return changed_files(self._output.root, self.record.files or {}) if self.record else []

    @cached_property
    def is_intact(self) -> bool:
        path = self._output.scales
        if CANDIDATES in self.edited or not self._output.candidates.is_file():
            return False
        try:
            scales = load_scales(path, [site.name for site in self._sites])
        except SmoothError:
            return False
        for site in self._sites:
            scale = scales[site.name]
            if scale.shape != (site.width,) or not scale.is_floating_point():
                return False
            if not (scale.isfinite() & (scale > 0)).all():
                raise GateError(
                    f"In {path}, {site.name} holds a NaN, an infinity or a scale that is not "
                    "above 0. Mend the file, or delete it to search again."
                )
        return True


class Search(Stage):
    name = "search"
    saved: _SavedScales

    def __init__(self, job: Job, output: Output, stats: Calibrate) -> None:
        self._job, self._output, self.stats = job, output, stats
        self._taps = {tap.name: tap for tap in job.plan.taps}
        self.saved = _SavedScales(output, job.sites, self._origin())
        self.is_edited = self.is_saved() and SCALES in self.saved.edited
        if self.is_edited:
            note(
                f"{output.scales} has changed since the search, and is used as it is. "
                "Delete it to search again."
            )

    def _origin(self) -> Origin:
        job, stats = self._job, self.stats.saved.origin()
        inputs = {
            "model": job.weights.shards.stamp(),
            "weights": job.weights_digest,
            "statistics": digest({k: one for k, one in stats.inputs.items() if k != "weights"}),
            "smooth": digest([_spelt_out(planned) for planned in job.plan.applied]),
            "search": job.settings.search.model_dump(),
            "quant": job.settings.quant.model_dump(include=_SCHEME_KEYS),
        }
        schemes, usual = job.site_schemes, job.selection.scheme
        if exceptions := {site: str(own) for site, own in schemes.items() if own != usual}:
            inputs["quant.per_module"] = digest(exceptions)
        if job.imported and job.imported.scales:
            inputs["scales"] = job.imported.scales_digest
        taps = digest(list(taps_read(job.sites, self._taps)))
        return stats.plus(inputs, statistics=stats.inputs.get("weights"), taps=taps)

    def smoothed_origin(self) -> Origin:
        """All that the smoothed model depends on."""
        return self.saved.origin().plus({}, scales=self.saved.digest)

    def is_wanted(self) -> bool:
        return self._job.settings.stage != "calibrate"

    def is_goal(self) -> bool:
        """Whether the run ends here, or the folder has a search of its own to mend."""
        job, ours = self._job, self.saved.status() not in ("missing", "other_settings")
        return self.is_wanted() and (ours or not (job.publishes or job.held_out))

    def files(self) -> list[Path]:
        # A record of ours vouches for the other two, even if they are damaged past recognition.
        others = [] if self.saved.record else [self._output.scales, self._output.candidates]
        return [self.saved.path, *others]

    def needs(self) -> list[Stage]:
        return [self.stats] if self.stats.is_wanted() else []

    def run(self, workers: Workers) -> None:
        job, journal = self._job, self._output.journal("search", self.saved.origin().record())
        found = dict(job.imported.scales) if job.imported else {}
        survey: list[SiteResult] = []
        if left := [planned for planned in job.plan.applied if planned.site.name not in found]:
            searched, survey = self._search(workers, left, journal)
            found |= {result.site: result for result in searched}
        ordered = [found[site.name] for site in job.sites]
        save_results(self._output.root, ordered, self.saved.header(), survey)
        self.saved.look_again()
        self._output.write_plan(job.plan)
        journal.discard()

    def _search(
        self, workers: Workers, applied: Sequence[PlannedSite], journal: Journal
    ) -> tuple[list[SiteResult], list[SiteResult]]:
        """Each site's result, and a grid of alphas on a few of the sites."""
        job, folder = self._job, self.stats.folder
        saved = SavedStats.open(folder)
        require_intact(folder, rows=True)
        if not any(absmax.any() for absmax in read_column(folder, "absmax").values()):
            raise SmoothError(
                f"Every activation in {folder} is zero, so there is nothing to choose scales by. "
                "Check that the calibration data is not only padding."
            )

        def task(name: str, method: Any, some: Sequence[PlannedSite], size: int) -> Task:
            sites = [planned.site for planned in some]
            weights = job.weights.only(part.tensor for site in sites for part in site.slices)
            schemes = {site.name: job.site_schemes[site.name] for site in sites}
            taps = taps_read(sites, self._taps)
            searcher = Searcher(some, taps, weights, saved, job.settings.search, schemes)
            return Task(name, method, (searcher, journal.folder / name), size)

        searches = [
            task(_shard_name(shard), Searcher.search, shard, len(shard))
            for shard in shards(applied, job.weights.shapes)
        ]
        sample = self._to_survey(applied) if saved.row_chunks else []
        surveys = [task("survey alphas", Searcher.survey, sample, 0)] if sample else []
        pool = Pool(job.settings.cluster.searchers, job.depth, job.worker_memory, gpu=True)
        run_tasks(workers, searches + surveys, pool, label="search", unit="sites", journal=journal)

        def results(tasks: Sequence[Task]) -> list[SiteResult]:
            return [one for task in tasks for one in load_results(journal.folder / task.name)]

        return results(searches), results(surveys)

    def _to_survey(self, applied: Sequence[PlannedSite]) -> list[PlannedSite]:
        """A middle site of each applier for which the search itself tries no grid of alphas."""
        mode, schemes = self._job.settings.search.mode, self._job.site_schemes
        by_applier: dict[str, list[PlannedSite]] = {}
        for planned in applied:
            on_grid = mode == "grid" or (
                mode == "solve" and not schemes[planned.site.name].solvable
            )
            searched = planned.site.kind == "logits" and mode != "fixed"
            if planned.alpha is not None or not (on_grid or searched):
                by_applier.setdefault(planned.site.applier, []).append(replace(planned, alpha=None))
        return [some[len(some) // 2] for some in by_applier.values()]


@dataclass(frozen=True)
class Searcher:
    """Searches a shard from the weights and the saved statistics, reading only its own layers."""

    applied: Sequence[PlannedSite]
    taps: Mapping[str, Tap]
    weights: Weights
    stats: SavedStats
    options: schema.Search
    schemes: Mapping[str, Scheme]

    def search(self, folder: Path, device: torch.device) -> None:
        data = self.stats.data(self.weights, self.taps, device)
        results = search_sites(self.applied, data, self.weights.shapes, self.options, self.schemes)
        if not self.stats.row_chunks:
            results = [_unmeasured(result) for result in results]
        save_results(folder, results, {})

    def survey(self, folder: Path, device: torch.device) -> None:
        """Try a grid of alphas on each site alone, for the report. Nothing of it is applied."""
        full = self.stats.data(self.weights, self.taps, device)
        data = replace(full, rows=lambda tap, _: full.rows(tap, _SURVEY_ROWS))
        others = data, self.weights.shapes, self.options.model_copy(update=_SURVEY), self.schemes
        save_results(folder, [search_sites([one], *others)[0] for one in self.applied], {})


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
            *([] if p.power == 1 else [p.power]),
        ]
        for p in site.slices
    ]
    rope = [ties.rope.size, ties.rope.neighbours] if ties and ties.rope else None
    return [site.name, planned.alpha, slices, ties and [ties.groups, ties.head_dim, rope]]
