"""A run whose stages are done, as the summary and the report see it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.stages.calibrate import Calibrate
from ray_smooth.stages.convert import Convert, GateErrors
from ray_smooth.stages.evaluate import Evaluate
from ray_smooth.stages.publish import Publish
from ray_smooth.stages.round import Round
from ray_smooth.stages.search import Search
from ray_smooth.stages.sensitivity import Sensitivity
from ray_smooth.stages.serve import Serve
from ray_smooth.stages.target import Target


@dataclass
class History:
    """What a run has done so far."""

    run: str  # its name on the dashboard
    times: dict[str, dict[str, Any]] = field(default_factory=dict)  # of each wanted stage, by name
    notes: list[str] = field(default_factory=list)
    retries: int = 0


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
    shards: Convert
    publication: Publish
    server: Serve

    def published(self) -> dict[Path, list[str]]:
        """The folder of each checkpoint that is this run's, with the files that a run wrote."""
        saved = self.shards.saved.items()
        return {
            result.folder: one.names for result, one in saved if self.publication.is_whole(result)
        }

    def gate_errors(self) -> GateErrors:
        """Those of the checkpoints that are this run's."""
        saved = (self.shards.saved[r] for r in self.shards.saved if self.publication.is_whole(r))
        return next((one.record["layers"] for one in saved if one.record), {})
