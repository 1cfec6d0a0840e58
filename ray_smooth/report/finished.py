"""A run whose stages are done, as the summary and the report see it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_smooth.run.checkpoints import GateErrors, SavedCheckpoint
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.ownership import CARD
from ray_smooth.stages.calibrate import Calibrate
from ray_smooth.stages.compare import Compare
from ray_smooth.stages.convert import Convert
from ray_smooth.stages.evaluate import Evaluate
from ray_smooth.stages.round import Round
from ray_smooth.stages.search import Search
from ray_smooth.stages.sensitivity import Sensitivity
from ray_smooth.stages.serve import Serve
from ray_smooth.stages.target import Target


@dataclass(frozen=True)
class FinishedRun:
    job: Job
    output: Output
    stats: Calibrate
    scales: Search
    levels: Round
    target: Target
    evaluation: Evaluate
    sensitivity: Sensitivity
    compared: Compare
    shards: Convert
    server: Serve
    times: dict[str, dict[str, Any]]  # of each wanted stage, by name
    retries: int

    def published(self) -> dict[Path, SavedCheckpoint]:
        """The checkpoints that are this run's in every file, by their folders."""
        every = self.shards.checkpoints.values()
        return {saved.result.folder: saved for saved in every if saved.is_whole()}

    def files(self) -> dict[Path, list[str]]:
        """What ray-smooth wrote into each of those folders, and the card, whoever wrote it."""
        found = {folder: saved.names for folder, saved in self.published().items()}
        if (card := self.output.quantized.folder / CARD).is_file() and card.parent in found:
            found[card.parent] = sorted({*found[card.parent], CARD})
        return found

    def gate_errors(self) -> GateErrors:
        return next((one.record.layers for one in self.published().values() if one.record), {})
