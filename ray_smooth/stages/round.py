"""The round stage: chooses the levels of 4-bit weights, and of any that take GPTQ."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.checkpoint.writer import checksum
from ray_smooth.export.levels import RECORD, SUMS, LevelsRecord, row_sums, save_levels
from ray_smooth.export.selection import Selection, select
from ray_smooth.plan.site import Projection, Site, Tap, sites_by_layer
from ray_smooth.plan.sizes import is_roomy
from ray_smooth.rounding.batches import Batch, batches
from ray_smooth.rounding.matrices import BatchRounder, Method
from ray_smooth.run.folders import ResultFolder
from ray_smooth.run.job import Job
from ray_smooth.run.journal import Journal
from ray_smooth.run.output import Output, refuse_foreign_folder
from ray_smooth.run.saved import Origin, Saved
from ray_smooth.settings.schema import options, read_preset
from ray_smooth.smoothing.activations import loudest_hidden
from ray_smooth.smoothing.results import SCALES, SavedFolds
from ray_smooth.smoothing.saved import SavedStats
from ray_smooth.stages.search import Search
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Pool, Workers
from ray_smooth.stages.walking import Part, WalkingStage
from ray_smooth.stats.store import read_column, require_intact
from ray_smooth.streaming.workspace import Visit, Workspace
from ray_smooth.utils.files import changed_files
from ray_smooth.utils.grouping import lists_by_key
from ray_smooth.utils.notes import note
from ray_smooth.utils.records import digest, remove_unfinished, write_record


class Round(WalkingStage):
    """It also says what the quantized model depends on, even where it has nothing to round."""

    name = "round"
    saved: Saved[LevelsRecord]

    def __init__(
        self, job: Job, output: Output, scales: Search, result: ResultFolder | None = None
    ) -> None:
        """Its `result` is levels/, unless another is given."""
        self._job, self._output, self.scales = job, output, scales
        self._result = result or output.levels
        self.folder = self._result.folder if job.selection.rounded else None
        self._taps = {tap.name: tap for tap in job.plan.taps}
        self.saved = Saved(self._result.record, LevelsRecord, self._origin)
        if self.is_wanted():
            refuse_foreign_folder(self._result)

    def quantized_origin(self) -> Origin:
        """All that the quantized smoothed model depends on."""
        built_from: dict[str, str | None] = {}
        if self.folder:
            record = self.saved.load()
            files = record and {name: entry["digest"] for name, entry in record.files.items()}
            built_from["levels"] = digest(files) if files else None
        if self._job.selection.static_fp8_taps:
            built_from["FP8 ranges"] = "with headroom"
        return self._origin().plus({}, **built_from)

    def keeping(self, saved: Mapping[str, Any]) -> list[str]:
        """The settings that gave a result of these inputs, where this run's defaults differ."""
        theirs, selection = saved.get("quant.rounding"), self._job.selection
        found: list[str] = []
        if not _has_modules(selection, saved):
            others = _other_defaults(self._job)
            setting = next((key for key, one in others.items() if _has_modules(one, saved)), None)
            found, selection = ([setting], others[setting]) if setting else ([], selection)
        if theirs != _rounding_digest(selection):
            ways = (replace(selection, rounding=way) for way in ("nearest", "gptq", "gptq_4bit"))
            fitting = [one.rounding for one in ways if _rounding_digest(one) == theirs]
            found += [f"quant.rounding={way}" for way in fitting[:1]]
        return found

    def for_quantizing(self) -> list[Stage]:
        """The stages whose results the quantized smoothed model is made from."""
        static = [self.scales.stats] if self._job.selection.static_taps else []
        return [self.scales, *static, *([self] if self.folder else [])]

    def _origin(self) -> Origin:
        inputs, built_from = self._choices
        return self.scales.smoothed_origin().plus(inputs, **built_from)

    @cached_property
    def _choices(self) -> tuple[dict[str, str], dict[str, str]]:
        """Digests of which modules are quantized and how, for `inputs` and for `built_from`."""
        selection = self._job.selection
        inputs = _module_digests(selection)
        built_from = {"modules": digest([p.module for p in selection.projections])}
        if any(one.weights.format.steps.found_again for one in set(selection.schemes.values())):
            built_from["FP8 blocks"] = "with powers of two"
        if rounding := _rounding_digest(selection):
            inputs["quant.rounding"] = rounding
            built_from["observed"] = digest(list(self._taps))
        return inputs, built_from

    def is_wanted(self) -> bool:
        job = self._job
        read = job.held_out or (job.publishes and job.exports)
        return bool(self.folder and (read or job.settings.stage == "round"))

    def is_goal(self) -> bool:
        return self.is_wanted() and self._job.settings.stage == "round"

    def needs(self) -> list[Stage]:
        return [self.scales, *self.scales.needs()]

    def can_join(self) -> bool:
        """A search's task knows only the scales that it has found itself."""
        return not (self._job.imported and self._job.imported.scales)

    def part(self, workers: Workers, earlier: Sequence[Part]) -> Part:
        job, stats = self._job, self.scales.stats
        roomy = is_roomy(workers.device, workers.memory)
        # Each place's result says which scales it had, since they may not be known yet.
        inputs = (
            self._origin().plus({"device": workers.device, "roomy": roomy}, scales=None).record()
        )
        journal = self._output.journal("round", inputs, "levels")
        staged, saved = journal.folder / "levels", SavedStats(stats.folder)
        if self._taps:  # a run from scales alone has no statistics
            require_intact(stats.folder, rows=True)
            saved = SavedStats.open(stats.folder)
        self._note_unsampled(saved)
        every = batches(job.selection.rounded, job.shapes, roomy)
        shard_of = {p.site.layer: n for n, shard in self.scales.shards.items() for p in shard}
        places = lists_by_key((shard_of.get(one.layer, one.layer.name), one) for one in every)
        folds = self._folds(places, earlier[0].journal if earlier else None)
        taps = _TapsOf(self._taps, job.sites, stats.folder)

        def visit(place: str) -> Rounder:
            selection, dtypes = job.selection, job.weights.dtypes
            methods = {
                f"{batch.name}.safetensors": {
                    p: Method(selection.format(p, dtypes[p.tensor]), selection.compensates(p))
                    for p in batch.projections
                }
                for batch in places[place]
            }
            own = [p for batch in places[place] for p in batch.projections]
            weights = job.weights.only(p.tensor for p in own)
            return Rounder(methods, weights, saved, folds(place), *taps.read_by(own), staged)

        def stands(place: str, result: Mapping[str, Any]) -> bool:
            known = folds(place)
            has_scales = known and _scales_digest(known.load()) == result["scales"]
            return bool(has_scales) and not changed_files(staged, result["files"])

        def conclude(results: Mapping[str, Any]) -> None:
            remove_unfinished(staged)
            modules = {f"{b.name}.safetensors": [p.module for p in b.projections] for b in every}
            files = dict(sorted(item for one in results.values() for item in one["files"].items()))
            write_record(
                staged / RECORD, self.saved.header() | {"files": files, "modules": modules}
            )
            self._result.publish(staged)
            self.saved.look_again()
            journal.discard()

        pool = Pool(job.settings.cluster.searchers, job.depth, job.worker_memory)
        sizes = {place: sum(len(b.projections) for b in own) for place, own in places.items()}
        return Part(self.name, "modules", pool, journal, sizes, visit, conclude, stands=stands)

    def _folds(
        self, places: Mapping[str, Sequence[Batch]], search: Journal | None
    ) -> Callable[[str], SavedFolds | None]:
        """Finds a place's scales. It has none yet if its task will first `search` for them."""
        sites, shards = sites_by_layer(self._job.sites), self.scales.shards
        every = None if search else SavedFolds.open(self._output.scales, self._job.sites)

        def find(place: str) -> SavedFolds | None:
            if place in shards:
                layers = dict.fromkeys(planned.site.layer for planned in shards[place])
            else:
                layers = {places[place][0].layer: None}
            own = [site for layer in layers for site in sites.get(layer, ())]
            if not search:
                return every and every.only(own)
            if not own:
                return SavedFolds((), Shards(self._output.root, {}))
            is_done = search.file(place).exists()
            return SavedFolds.open(search.folder / place / SCALES, own) if is_done else None

        return find

    def _note_unsampled(self, stats: SavedStats) -> None:
        selection = self._job.selection
        sampled = {
            name
            for name, tap in self._taps.items()
            if stats.row_chunks and (tap.expert is None or stats.expert_rows)
        }
        if stats.has_head_rows:
            sampled.update(p.tap for p in selection.outer)
        wanted = filter(selection.compensates, selection.rounded)
        if plain := [p.module for p in wanted if p.tap not in sampled]:
            note(
                f"GPTQ needs sampled rows, and the statistics have none for {len(plain):,} "
                f"modules, such as {plain[0]}. They are rounded to nearest."
            )


def _module_digests(selection: Selection) -> dict[str, str]:
    found = {"quant.ignore": digest([p.module for p in selection.ignored])}
    # A head in the preset's own scheme is an exception too.
    if exceptions := {p.module: "outer" for p in selection.outer} | selection.exceptions:
        found["quant.per_module"] = digest(exceptions)
    return found


def _has_modules(selection: Selection, saved: Mapping[str, Any]) -> bool:
    return all(saved.get(key) == one for key, one in _module_digests(selection).items())


def _other_defaults(job: Job) -> dict[str, Selection]:
    """The selections in which modules that the job spares have the preset's scheme, by setting."""
    quant, changes = job.settings.quant, dict[str, dict[str, Any]]()
    sides = quant.activations, quant.weights
    for name in options("quant"):
        preset = read_preset(name)
        if (preset.activations, preset.weights) == sides and not preset.experts:
            if any(p.expert is not None for p in job.layout.projections):
                changes[f"quant.experts={name}"] = {"experts": name}
            if any(p.absorbed for p in job.layout.projections):
                rules = {**(quant.per_module or {}), "*.kv_b_proj": name}
                changes[f"'quant.per_module={{*.kv_b_proj:{name}}}'"] = {"per_module": rules}
    return {key: select(job.layout, quant.model_copy(update=one)) for key, one in changes.items()}


def _rounding_digest(selection: Selection) -> str | None:
    rounded = selection.rounded
    return digest([selection.compensates(p) for p in rounded]) if rounded else None


def _scales_digest(folds: Folds) -> str:
    return digest({site: checksum(scale) for site, scale in folds.scales.items()})


class _TapsOf:
    def __init__(self, taps: Mapping[str, Tap], sites: Sequence[Site], stats: Path) -> None:
        self._taps, self._kinds = taps, {site.taps[-1]: site.kind for site in sites}
        self._loudest = loudest_hidden(taps, partial(read_column, stats))

    def read_by(self, projections: Sequence[Projection]) -> tuple[dict[str, Tap], dict[str, str]]:
        """The taps that it takes to round these, and the kind of any site at their inputs."""
        read = {p.tap for p in projections}
        loudest = {name for p in projections for name in self._loudest.get(p.layer.name, ())}
        taps = {name: self._taps[name] for name in sorted((read | loudest) & self._taps.keys())}
        return taps, {name: self._kinds[name] for name in read & self._kinds.keys()}


@dataclass(frozen=True)
class Rounder(Visit):
    """Rounds a few layers from the weights, the statistics and the scales, into `folder`."""

    methods: Mapping[str, Mapping[Projection, Method]]  # by file
    weights: Weights
    stats: SavedStats
    folds: SavedFolds | None  # None: those that the search has found in the same task
    taps: Mapping[str, Tap]
    kinds: Mapping[str, str]
    folder: Path

    def reads(self) -> Sequence[Shards]:
        return [self.weights.shards]

    def finish(self, space: Workspace) -> dict[str, Any]:
        folds = self.folds.load(space.device) if self.folds else space.folds
        assert folds
        data = self.stats.data(space.weights(self.weights), self.taps)
        rounder, files = BatchRounder(data, self.weights.shapes, folds, self.kinds), {}
        # The layers' dense modules go together, since a CPU takes a stack of small ones faster.
        dense = [file for file, own in self.methods.items() if next(iter(own)).expert is None]
        for some in (dense, *([file] for file in self.methods if file not in dense)):
            methods = {p: one for file in some for p, one in self.methods[file].items()}
            modules = {}
            for projection, rounded in rounder.round(methods):
                stored = methods[projection].format.pack(rounded)
                stored[SUMS] = row_sums(rounded.values())
                modules[projection] = {key: x.cpu() for key, x in stored.items()}
            for file in some:
                own = {p.module: modules[p] for p in self.methods[file]}
                files[file] = save_levels(self.folder / file, own)
        return {"files": files, "scales": _scales_digest(folds)}
