"""Searches a shard from a checkpoint and saved statistics, reading only its own layers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ray_smooth.checkpoint.reader import Checkpoint
from ray_smooth.config import Search
from ray_smooth.errors import SmoothError
from ray_smooth.plan.policy import Step
from ray_smooth.plan.site import Tap
from ray_smooth.scales.quantizers import Scheme
from ray_smooth.search.choose import search_steps
from ray_smooth.search.inputs import Evidence
from ray_smooth.search.results import Outcome, save_outcomes
from ray_smooth.stats.rows import RowReader
from ray_smooth.stats.store import read_channels, read_manifest

_SURVEY = {"mode": "grid", "min": 0.0, "max": 1.0, "steps": 11}
_SURVEY_ROWS = 256


@dataclass(frozen=True)
class SavedSearch:
    checkpoint: Checkpoint
    stats: Path
    options: Search
    scheme: Scheme
    taps: Mapping[str, Tap] = field(repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"taps": {}}  # each task brings its own

    def taps_of(self, steps: Sequence[Step]) -> dict[str, Tap]:
        return {name: self.taps[name] for step in steps for name in step.site.taps}

    def to_survey(self, steps: Sequence[Step]) -> list[Step]:
        """A middle site of each applier for which the search itself tries no grid of alphas."""
        on_grid = self.options.mode == "grid" or (
            self.options.mode == "solve" and not self.scheme.integer
        )
        by_applier: dict[str, list[Step]] = {}
        for step in steps:
            searched = step.site.on_logits and self.options.mode != "fixed"
            if step.alpha is not None or not (on_grid or searched):
                by_applier.setdefault(step.site.applier, []).append(replace(step, alpha=None))
        has_rows = bool(read_manifest(self.stats)["row_chunks"])
        return [some[len(some) // 2] for some in by_applier.values() if has_rows]

    def search(
        self, steps: Sequence[Step], taps: Mapping[str, Tap], folder: Path, device: torch.device
    ) -> None:
        outcomes = search_steps(
            steps, self._evidence(taps, device), self.checkpoint.shapes, self.options, self.scheme
        )
        if not read_manifest(self.stats)["row_chunks"]:
            outcomes = [_unmeasured(outcome) for outcome in outcomes]
        save_outcomes(folder, outcomes, {})

    def survey(
        self, steps: Sequence[Step], taps: Mapping[str, Tap], folder: Path, device: torch.device
    ) -> None:
        """For the report. Each site is taken alone, and nothing of it is applied."""
        full, options = self._evidence(taps, device), self.options.model_copy(update=_SURVEY)
        evidence = replace(full, rows=lambda tap, _: full.rows(tap, _SURVEY_ROWS))
        shapes = self.checkpoint.shapes
        outcomes = [search_steps([s], evidence, shapes, options, self.scheme)[0] for s in steps]
        save_outcomes(folder, outcomes, {})

    def _evidence(self, taps: Mapping[str, Tap], device: torch.device) -> Evidence:
        manifest, stats = read_manifest(self.stats), read_channels(self.stats, taps)
        for name, tap in taps.items():
            if name not in stats or stats[name].absmax.shape != (tap.width,):
                raise SmoothError(f"{self.stats} is damaged: it lacks {name}. Calibrate again.")
        rows = RowReader(
            self.stats, manifest["row_chunks"], manifest["ranks"], manifest["expert_rows"]
        )
        return Evidence(taps, stats, rows.read, self.checkpoint.read, device)


def _unmeasured(outcome: Outcome) -> Outcome:
    return replace(outcome, candidates=tuple(replace(c, loss=math.nan) for c in outcome.candidates))
