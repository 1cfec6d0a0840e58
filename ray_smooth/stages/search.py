"""The search stage: chooses each site's scales, in shards of a few layers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.errors import GateError, SmoothError
from ray_smooth.numbers.quantizers import Scheme
from ray_smooth.plan.policy import PlannedSite
from ray_smooth.plan.site import Site, Tap
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.saved import Origin, Saved
from ray_smooth.settings import schema
from ray_smooth.smoothing.activations import taps_read
from ray_smooth.smoothing.batches import shard_name, shards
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
from ray_smooth.stages.tasks import Pool, Workers
from ray_smooth.stages.walking import Part, WalkingStage
from ray_smooth.stats.store import read_column, require_intact
from ray_smooth.streaming.workspace import Visit, Workspace
from ray_smooth.utils.files import changed_files
from ray_smooth.utils.notes import note
from ray_smooth.utils.records import digest, file_digest

_SURVEY = {"mode": "grid", "min": 0.0, "max": 1.0, "steps": 11}
_SURVEY_ROWS, _SURVEYED = 256, "survey"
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


class Search(WalkingStage):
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
        if exceptions := job.selection.exceptions_among(job.site_schemes):
            inputs["quant.per_module"] = digest(exceptions)
        if job.imported and job.imported.scales:
            inputs["scales"] = job.imported.scales_digest
        taps = digest(list(taps_read(job.sites, self._taps)))
        return stats.plus(inputs, statistics=stats.inputs.get("weights"), taps=taps)

    def smoothed_origin(self) -> Origin:
        """All that the smoothed model depends on."""
        return self.saved.origin().plus({}, scales=self.saved.digest)

    def aligned_taps(self) -> set[str]:
        """The inputs whose scales count on steps that are powers of two."""
        winners = self.saved.record.sites if self.saved.record else {}
        aligned = (site for site in self._job.sites if "aligned" in winners.get(site.name, {}))
        return {tap for site in aligned for tap in site.taps}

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

    @cached_property
    def shards(self) -> dict[str, list[PlannedSite]]:
        """The sites to search, by the place of a walk."""
        job = self._job
        given = job.imported.scales if job.imported else {}
        left = [planned for planned in job.plan.applied if planned.site.name not in given]
        return {shard_name(shard): shard for shard in shards(left, job.weights.shapes)}

    def part(self, workers: Workers, earlier: Sequence[Part]) -> Part:
        job, journal = self._job, self._output.journal("search", self.saved.origin().record())
        saved = self._checked_stats() if self.shards else SavedStats(self.stats.folder)
        every = [planned for shard in self.shards.values() for planned in shard]
        surveyed = self._to_survey(every) if saved.row_chunks else []

        def visit(place: str) -> Searcher:
            sites = {planned.site.name: planned.site for planned in self.shards[place]}
            return Searcher(
                applied=self.shards[place],
                surveyed=[planned for planned in surveyed if planned.site.name in sites],
                taps=taps_read(list(sites.values()), self._taps),
                weights=job.weights.only(p.tensor for site in sites.values() for p in site.slices),
                stats=saved,
                options=job.settings.search,
                schemes={name: job.site_schemes[name] for name in sites},
                folder=journal.folder / place,
            )

        def conclude(results: Mapping[str, Any]) -> None:
            found = dict(job.imported.scales) if job.imported else {}
            curves: dict[str, SiteResult] = {}
            for place in results:
                found |= {one.site: one for one in load_results(journal.folder / place)}
                curves |= {
                    one.site: one for one in load_results(journal.folder / place / _SURVEYED)
                }
            ordered = [found[site.name] for site in job.sites]
            survey = [curves[planned.site.name] for planned in surveyed]
            save_results(self._output.root, ordered, self.saved.header(), survey)
            self.saved.look_again()
            self._output.write_plan(job.plan)
            journal.discard()

        pool = Pool(job.settings.cluster.searchers, job.depth, job.worker_memory)
        sizes = {place: len(shard) for place, shard in self.shards.items()}
        return Part(self.name, "sites", pool, journal, sizes, visit, conclude)

    def _checked_stats(self) -> SavedStats:
        folder = self.stats.folder
        saved = SavedStats.open(folder)
        require_intact(folder, rows=True)
        if not any(absmax.any() for absmax in read_column(folder, "absmax").values()):
            raise SmoothError(
                f"Every activation in {folder} is zero, so there is nothing to choose scales by. "
                "Check that the calibration data is not only padding."
            )
        return saved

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
class Searcher(Visit):
    """Searches a shard from the weights and the saved statistics, and saves that in `folder`."""

    applied: Sequence[PlannedSite]
    surveyed: Sequence[PlannedSite]  # each tries a grid of alphas alone, only for the report
    taps: Mapping[str, Tap]
    weights: Weights
    stats: SavedStats
    options: schema.Search
    schemes: Mapping[str, Scheme]
    folder: Path

    def reads(self) -> Sequence[Shards]:
        return [self.weights.shards]

    def finish(self, space: Workspace) -> None:
        data, shapes = self.stats.data(space.weights(self.weights), self.taps), self.weights.shapes
        if data.gradients:  # which has far more rows than a grid of alphas needs
            data = replace(data, most_rows=schema.SEARCH_ROWS)
        results = search_sites(self.applied, data, shapes, self.options, self.schemes)
        if not self.stats.row_chunks:
            results = [_unmeasured(result) for result in results]
        save_results(self.folder, results, {})
        scales = {one.site: torch.from_numpy(one.scale).to(space.device) for one in results}
        space.folds = Folds([planned.site for planned in self.applied], scales)

        few = replace(data, most_rows=_SURVEY_ROWS)
        others = few, shapes, self.options.model_copy(update=_SURVEY), self.schemes
        curves = [search_sites([one], *others)[0] for one in self.surveyed]
        save_results(self.folder / _SURVEYED, curves, {})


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
