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
from ray_smooth.errors import GateError, SmoothError
from ray_smooth.numbers.quantizers import Scheme
from ray_smooth.plan.policy import PlannedSite
from ray_smooth.plan.site import Tap
from ray_smooth.run.job import Job
from ray_smooth.run.journal import Journal
from ray_smooth.run.origin import Origin
from ray_smooth.run.output import Output
from ray_smooth.settings import schema
from ray_smooth.smoothing.activations import taps_read
from ray_smooth.smoothing.batches import shards
from ray_smooth.smoothing.choose import search_sites
from ray_smooth.smoothing.results import (
    CANDIDATES,
    SCALES,
    SiteResult,
    load_results,
    load_scales,
    save_results,
)
from ray_smooth.smoothing.saved import SavedStats
from ray_smooth.stages.calibrate import Calibrate, format_1_inputs
from ray_smooth.stages.tasks import Pool, Stage, Task, Workers, run_tasks
from ray_smooth.stats.store import read_column
from ray_smooth.utils.files import changed_files
from ray_smooth.utils.records import Record, digest, file_digest, saved_record

log = logging.getLogger(__name__)

_SURVEY = {"mode": "grid", "min": 0.0, "max": 1.0, "steps": 11}
_SURVEY_ROWS = 256
_SCHEME_KEYS = {"activations", "weights", "kv_cache", "group_size"}
_RECORD_KEYS = {"inputs": dict, "sites": dict, "survey": list}


class Search(Stage):
    name = "search"

    def __init__(self, job: Job, output: Output, stats: Calibrate) -> None:
        self._job, self._output, self.stats = job, output, stats
        self._taps = {tap.name: tap for tap in job.plan.taps}
        self.is_edited = False  # whether the user has changed the saved scales
        self._scales_digest = self._saved_digest()

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """All that the scales depend on, and so the smoothed model."""
        job = self._job
        inputs = self.stats.inputs | {
            "model": job.weights.shards.stamp(),
            "weights": job.weights_digest,
            "statistics": digest(format_1_inputs(self.stats.inputs)),
            "smooth": digest([_spelt_out(planned) for planned in job.plan.applied]),
            "search": job.settings.search.model_dump(),
            "quant": job.settings.quant.model_dump(include=_SCHEME_KEYS),
        }
        schemes, usual = job.site_schemes, job.selection.scheme
        if exceptions := {site: str(own) for site, own in schemes.items() if own != usual}:
            inputs["quant.per_module"] = digest(exceptions)
        if job.imported and job.imported.scales:
            inputs["scales"] = job.imported.scales_digest
        return inputs

    @cached_property
    def _origin(self) -> Origin:
        taps = digest(list(taps_read(self._job.sites, self._taps)))
        return Origin(self.inputs, {"statistics": self.stats.inputs.get("weights"), "taps": taps})

    def smoothed_origin(self) -> Origin:
        """All that the smoothed model depends on."""
        return Origin(self.inputs, {**self._origin.built_from, "scales": self._scales_digest})

    @cached_property
    def record(self) -> Record | None:
        """The record that the run found, if it is whole."""
        return saved_record(self._output.winners, _RECORD_KEYS)

    def is_wanted(self) -> bool:
        return self._job.settings.stage != "calibrate"

    def is_goal(self) -> bool:
        """Whether the run ends here, or the folder has a search of its own to mend."""
        job, output = self._job, self._output
        ours = output.winners.exists() and not (
            self.record and self._origin.changes(self.record, job, output)
        )
        return self.is_wanted() and (ours or not (job.publishes or job.held_out))

    def is_saved(self) -> bool:
        return self._scales_digest is not None

    def files(self) -> list[Path]:
        output = self._output
        # A record of ours vouches for the other two, even if they are damaged past recognition.
        return (
            [output.winners] if self.record else [output.winners, output.scales, output.candidates]
        )

    def _saved_digest(self) -> str | None:
        """The digest of the saved scales, if they are this run's and can be used."""
        job, output = self._job, self._output
        record = saved_record(output.winners, _RECORD_KEYS)
        if not record or not self._origin.is_that_of(record, job, output):
            return None
        changed = changed_files(output.root, record.get("files", {}))
        if CANDIDATES in changed or not output.candidates.is_file():
            return None
        try:
            scales = load_scales(output.scales, [site.name for site in job.sites])
        except SmoothError:
            return None
        for site in job.sites:
            scale = scales[site.name]
            if scale.shape != (site.width,) or not scale.is_floating_point():
                return None
            if not (scale.isfinite() & (scale > 0)).all():
                raise GateError(
                    f"In {output.scales}, {site.name} holds a NaN, an infinity or a scale that is "
                    "not above 0. Mend the file, or delete it to search again."
                )
        self.is_edited = SCALES in changed
        if self.is_edited:
            self._note(
                f"{output.scales} has changed since the search, and is used as it is. "
                "Delete it to search again."
            )
        return file_digest(output.scales)

    def _note(self, note: str) -> None:
        log.warning(note)
        self.notes = [*self.notes, note]

    def needs(self) -> list[Stage]:
        return [self.stats] if self.stats.is_wanted() else []

    def run(self, workers: Workers) -> None:
        job, journal = self._job, self._output.journal("search", self._origin.record())
        found = dict(job.imported.scales) if job.imported else {}
        survey: list[SiteResult] = []
        if left := [planned for planned in job.plan.applied if planned.site.name not in found]:
            searched, survey = self._search(workers, left, journal)
            found |= {result.site: result for result in searched}
        ordered = [found[site.name] for site in job.sites]
        save_results(self._output.root, ordered, self._origin.record(), survey)
        self._scales_digest = self._saved_digest()
        self._output.write_plan(job.plan)
        journal.discard()

    def _search(
        self, workers: Workers, applied: Sequence[PlannedSite], journal: Journal
    ) -> tuple[list[SiteResult], list[SiteResult]]:
        """Each site's result, and a grid of alphas on a few of the sites."""
        job, folder = self._job, self.stats.folder
        saved = SavedStats.open(folder)
        self.stats.require_rows()
        if not any(absmax.any() for absmax in read_column(folder, "absmax").values()):
            raise SmoothError(
                f"Every activation in {folder} is zero, so there is nothing to choose scales by. "
                "Check that the calibration data is not only padding."
            )

        def task(name: str, method: Any, some: Sequence[PlannedSite], size: int) -> Task:
            sites = [planned.site for planned in some]
            weights = job.weights.only(part.tensor for site in sites for part in site.slices)
            schemes = {site.name: job.site_schemes[site.name] for site in sites}
            searcher = Searcher(weights, saved, job.settings.search, schemes)
            arguments = searcher, some, taps_read(sites, self._taps), journal.folder / name
            return Task(name, method, arguments, size)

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

    weights: Weights
    stats: SavedStats
    options: schema.Search
    schemes: Mapping[str, Scheme]

    def search(
        self,
        applied: Sequence[PlannedSite],
        taps: Mapping[str, Tap],
        folder: Path,
        device: torch.device,
    ) -> None:
        data = self.stats.data(self.weights, taps, device)
        results = search_sites(applied, data, self.weights.shapes, self.options, self.schemes)
        if not self.stats.row_chunks:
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
        full = self.stats.data(self.weights, taps, device)
        options = self.options.model_copy(update=_SURVEY)
        data = replace(full, rows=lambda tap, _: full.rows(tap, _SURVEY_ROWS))
        shapes = self.weights.shapes
        results = [search_sites([one], data, shapes, options, self.schemes)[0] for one in applied]
        save_results(folder, results, {})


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
