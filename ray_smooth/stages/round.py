"""The round stage: chooses the levels of 4-bit weights, and of any that take GPTQ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from ray_smooth.checkpoint.fold import edits_by_tensor, sites_of
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.export.levels import RECORD, SUMS, LevelsRecord, row_sums, save_levels
from ray_smooth.export.selection import Selection
from ray_smooth.plan.site import Projection, Tap
from ray_smooth.rounding.batches import Batch, batches
from ray_smooth.rounding.matrices import BatchRounder, Method
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output, refuse_foreign_folder
from ray_smooth.run.saved import Origin, Saved
from ray_smooth.smoothing.activations import loudest_hidden
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.smoothing.saved import SavedStats
from ray_smooth.stages.search import Search
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Pool, Task, Workers, list_written, run_tasks
from ray_smooth.stats.store import read_column, require_intact
from ray_smooth.utils.notes import note
from ray_smooth.utils.records import digest, remove_unfinished, write_record


class Round(Stage):
    """It also says what the quantized model depends on, even where it has nothing to round."""

    name = "round"
    saved: Saved[LevelsRecord]

    def __init__(self, job: Job, output: Output, scales: Search) -> None:
        self._job, self._output, self.scales = job, output, scales
        self.folder = output.levels.folder if job.selection.rounded else None
        self._taps = {tap.name: tap for tap in job.plan.taps}
        self.saved = Saved(output.levels.record, LevelsRecord, self._origin)
        if self.is_wanted():
            refuse_foreign_folder(output.levels)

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
        inputs, built_from = self._choices
        return self.scales.smoothed_origin().plus(inputs, **built_from)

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

    def is_wanted(self) -> bool:
        job = self._job
        read = job.held_out or (job.publishes and job.exports)
        return bool(self.folder and (read or job.settings.stage == "round"))

    def is_goal(self) -> bool:
        return self.is_wanted() and self._job.settings.stage == "round"

    def needs(self) -> list[Stage]:
        return [self.scales, *self.scales.needs()]

    def run(self, workers: Workers) -> None:
        job, origin, stats = self._job, self._origin(), self.scales.stats
        journal = self._output.journal("round", origin.record(), "levels")
        staged, every = journal.folder / "levels", batches(job.selection.rounded, job.shapes)
        saved = SavedStats(stats.folder)  # a run from scales alone has no statistics
        if self._taps:
            require_intact(stats.folder, rows=True)
            saved = SavedStats.open(stats.folder)
        self._note_unsampled(saved)
        tasks = list(self._tasks(every, saved, staged))
        pool = Pool(job.settings.cluster.searchers, job.depth, job.worker_memory, gpu=True)
        run_tasks(workers, tasks, pool, label="round", unit="modules", journal=journal)

        remove_unfinished(staged)
        modules = {f"{b.name}.safetensors": [p.module for p in b.projections] for b in every}
        files = list_written(workers, [staged / name for name in modules], pool)
        write_record(staged / RECORD, self.saved.header() | {"files": files, "modules": modules})
        self._output.levels.publish(staged)
        self.saved.look_again()
        journal.discard()

    def _tasks(self, every: Sequence[Batch], stats: SavedStats, staged: Path) -> Iterator[Task]:
        job, selection, dtypes = self._job, self._job.selection, self._job.weights.dtypes
        folds, edits = SavedFolds.open(self._output.scales, job.sites), edits_by_tensor(job.sites)
        site_kinds = {site.taps[-1]: site.kind for site in job.sites}
        loudest = loudest_hidden(self._taps, partial(read_column, stats.folder))
        for batch in every:
            methods = {
                p: Method(selection.format(p, dtypes[p.tensor]), selection.compensates(p))
                for p in batch.projections
            }
            read = {p.tap for p in methods}
            names = sorted((read | loudest.get(batch.layer.name, set())) & self._taps.keys())
            taps = {name: self._taps[name] for name in names}
            kinds = {name: site_kinds[name] for name in read & site_kinds.keys()}
            sites = sites_of([edit for p in methods for edit in edits.get(p.tensor, ())])
            rounder = Rounder(job.weights.only(p.tensor for p in methods), stats, folds.only(sites))
            arguments = methods, taps, kinds, staged / f"{batch.name}.safetensors"
            yield Task(f"round {batch.name}", rounder.round, arguments, len(methods))

    def _note_unsampled(self, stats: SavedStats) -> None:
        selection = self._job.selection
        sampled = {
            name
            for name, tap in self._taps.items()
            if stats.row_chunks and (tap.expert is None or stats.expert_rows)
        }
        wanted = filter(selection.compensates, selection.rounded)
        if plain := [p.module for p in wanted if p.tap not in sampled]:
            note(
                f"GPTQ needs sampled rows, and the statistics have none for {len(plain):,} "
                f"modules, such as {plain[0]}. They are rounded to nearest."
            )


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
            stored = methods[projection].format.pack(rounded) | {SUMS: row_sums(rounded.values())}
            modules[projection.module] = {key: x.cpu() for key, x in stored.items()}
        save_levels(path, modules)
