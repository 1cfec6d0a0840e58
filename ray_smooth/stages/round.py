"""The round stage: chooses the levels of 4-bit weights, and of any that take GPTQ."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from ray_smooth.checkpoint.fold import Edit, edits_by_tensor, sites_of
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.export.levels import RECORD, RECORD_KEYS, SUMS, row_sums, save_levels
from ray_smooth.export.selection import Selection
from ray_smooth.plan.site import Projection, Tap
from ray_smooth.rounding.batches import Batch, batches
from ray_smooth.rounding.matrices import BatchRounder, Method
from ray_smooth.run.job import Job
from ray_smooth.run.origin import FP8_RANGES, Origin
from ray_smooth.run.output import Output, refuse_foreign_folder
from ray_smooth.smoothing.activations import loudest_hidden
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.smoothing.saved import SavedStats
from ray_smooth.stages.search import Search
from ray_smooth.stages.tasks import Pool, Stage, Task, Workers, list_written, run_tasks
from ray_smooth.stats.store import read_column, read_manifest
from ray_smooth.utils.files import changed_files
from ray_smooth.utils.records import digest, remove_unfinished, saved_record, write_record


class Round(Stage):
    """It also says what the quantized model depends on, even where it has nothing to round."""

    name = "round"

    def __init__(self, job: Job, output: Output, scales: Search) -> None:
        self._job, self._output, self.scales = job, output, scales
        self.folder = output.levels.folder if job.selection.rounded else None
        self._taps = {tap.name: tap for tap in job.plan.taps}
        if self.is_wanted():
            refuse_foreign_folder(output.levels)
        self._inspect()

    def quantized_origin(self) -> Origin:
        """All that the quantized smoothed model depends on."""
        origin = self._origin()
        built_from = dict(origin.built_from)
        if self.folder:
            built_from["levels"] = self._saved_digest()
        if self._job.selection.static_fp8_taps:
            built_from[FP8_RANGES] = "with headroom"
        return Origin(origin.inputs, built_from)

    def keeping(self, saved: Mapping[str, Any]) -> list[str]:
        """The `quant.rounding` that gave a result of these inputs, if this run's differs."""
        theirs, selection = saved.get("quant.rounding"), self._job.selection
        if theirs == _rounding_digest(selection):
            return []
        ways = (replace(selection, rounding=way) for way in ("nearest", "gptq", "gptq_4bit"))
        return [f"quant.rounding={s.rounding}" for s in ways if _rounding_digest(s) == theirs][:1]

    def for_quantizing(self) -> list[Stage]:
        """The stages whose results the quantized smoothed model is made from."""
        static = [self.scales.stats] if self._job.selection.static_taps else []
        return [self.scales, *static, *([self] if self.folder else [])]

    def _origin(self) -> Origin:
        smoothed, (inputs, built_from) = self.scales.smoothed_origin(), self._choices
        return Origin({**smoothed.inputs, **inputs}, {**smoothed.built_from, **built_from})

    @cached_property
    def _choices(self) -> tuple[dict[str, str], dict[str, str]]:
        """Digests of which modules are quantized and how, for `inputs` and for `built_from`."""
        selection = self._job.selection
        inputs = {"quant.ignore": digest([p.module for p in selection.ignored])}
        built_from = {"modules": digest([p.module for p in selection.projections])}
        if selection.exceptions:
            inputs["quant.per_module"] = digest(selection.exceptions)
        if rounding := _rounding_digest(selection):
            inputs["quant.rounding"] = rounding
            built_from["observed"] = digest(list(self._taps))
        return inputs, built_from

    def _inspect(self) -> None:
        levels = self._output.levels
        record = saved_record(levels.record, RECORD_KEYS) if self.folder else None
        self._record = None if record and changed_files(levels.folder, record["files"]) else record

    def _saved_digest(self) -> str | None:
        """The digest of the saved levels, if they are whole and are this run's."""
        record = self._record
        if not record or not self._origin().is_that_of(record, self._job, self._output):
            return None
        return digest({name: entry["digest"] for name, entry in record["files"].items()})

    def is_wanted(self) -> bool:
        job = self._job
        read = job.held_out or (job.publishes and job.exports)
        return bool(self.folder and (read or job.settings.stage == "round"))

    def is_goal(self) -> bool:
        return self.is_wanted() and self._job.settings.stage == "round"

    def is_saved(self) -> bool:
        return self._saved_digest() is not None

    def needs(self) -> list[Stage]:
        return [self.scales, *self.scales.needs()]

    def files(self) -> list[Path]:
        return [self._output.levels.record]

    def run(self, workers: Workers) -> None:
        job, origin, stats = self._job, self._origin(), self.scales.stats
        journal = self._output.journal("round", origin.record(), "levels")
        staged, every = journal.folder / "levels", batches(job.selection.rounded, job.shapes)
        saved = SavedStats(stats.folder)  # a run from scales alone has no statistics
        if self._taps:
            stats.require_rows()
            saved = SavedStats.open(stats.folder)
        whole = Rounder(job.weights, saved, SavedFolds.open(self._output.scales, job.sites))
        tasks = [self._task(whole, b, staged / f"{b.name}.safetensors") for b in every]
        pool = Pool(job.settings.cluster.searchers, job.depth, job.worker_memory, gpu=True)
        run_tasks(workers, tasks, pool, label="round", unit="modules", journal=journal)

        remove_unfinished(staged)
        modules = {f"{b.name}.safetensors": [p.module for p in b.projections] for b in every}
        files = list_written(workers, [staged / name for name in modules], pool)
        write_record(staged / RECORD, origin.record() | {"files": files, "modules": modules})
        self.notes = [*self._output.levels.publish(staged), *self._unsampled()]
        self._inspect()
        journal.discard()

    def _task(self, whole: "Rounder", batch: Batch, path: Path) -> Task:
        job, selection = self._job, self._job.selection
        methods = {
            p: Method(selection.format(p, job.weights.dtypes[p.tensor]), selection.compensates(p))
            for p in batch.projections
        }
        read = {p.tap for p in methods}
        names = sorted((read | self._loudest.get(batch.layer.name, set())) & self._taps.keys())
        taps = {name: self._taps[name] for name in names}
        kinds = {name: self._kinds[name] for name in read & self._kinds.keys()}
        sites = sites_of([edit for p in methods for edit in self._edits.get(p.tensor, ())])
        weights = whole.weights.only(p.tensor for p in methods)
        rounder = Rounder(weights, whole.stats, whole.folds.only(sites))
        arguments = methods, taps, kinds, path
        return Task(f"round {batch.name}", rounder.round, arguments, len(methods))

    @cached_property
    def _edits(self) -> dict[str, list[Edit]]:
        return edits_by_tensor(self._job.sites)

    @cached_property
    def _kinds(self) -> dict[str, str]:
        """The kind of site at each tap."""
        return {site.taps[-1]: site.kind for site in self._job.sites}

    @cached_property
    def _loudest(self) -> dict[str, set[str]]:
        return loudest_hidden(self._taps, partial(read_column, self.scales.stats.folder))

    def _unsampled(self) -> list[str]:
        """A note on the modules that should have had GPTQ, and had no rows for it."""
        selection = self._job.selection
        manifest = read_manifest(self.scales.stats.folder) if self._taps else {}
        sampled = {
            name
            for name, tap in self._taps.items()
            if manifest["row_chunks"] and (tap.expert is None or manifest["expert_rows"])
        }
        wanted = filter(selection.compensates, selection.rounded)
        if not (plain := [p.module for p in wanted if p.tap not in sampled]):
            return []
        return [
            f"GPTQ needs sampled rows, and the statistics have none for {len(plain):,} modules, "
            f"such as {plain[0]}. They are rounded to nearest."
        ]


def _rounding_digest(selection: Selection) -> str | None:
    rounded = selection.rounded
    return digest([selection.compensates(p) for p in rounded]) if rounded else None


@dataclass(frozen=True)
class Rounder:
    """Rounds a batch from the weights, the statistics and the scales, reading only its own."""

    weights: Weights
    stats: SavedStats
    folds: SavedFolds

    @torch.no_grad()
    def round(
        self,
        methods: Mapping[Projection, Method],
        taps: Mapping[str, Tap],
        kinds: Mapping[str, str],
        path: Path,
        device: torch.device,
    ) -> None:
        data = self.stats.data(self.weights, taps, device)
        rounder, modules = BatchRounder(data, self.folds.load(), kinds), {}
        for projection, rounded in rounder.round(methods):
            stored = methods[projection].format.encode(rounded) | {SUMS: row_sums(rounded.values())}
            modules[projection.module] = {key: x.cpu() for key, x in stored.items()}
        save_levels(path, modules)
