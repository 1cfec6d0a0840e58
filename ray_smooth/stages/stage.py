"""What a stage is, and which stages a run still needs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.run.saved import Saved
from ray_smooth.stages.tasks import Workers


class Stage(ABC):
    """One part of the job. Its result is saved, so that a later run need not repeat it."""

    name: str  # in summary.json
    saved: Saved[Any] | None = None  # None for one whose result lies in another's record

    @abstractmethod
    def is_wanted(self) -> bool:
        """Whether the settings put this stage into the run."""

    @abstractmethod
    def run(self, workers: Workers) -> None:
        """Do the work, and save its result."""

    @cached_property
    def notes(self) -> list[str]:
        """Those that it makes in this run. They are saved with its result."""
        return self.saved.notes if self.saved else []

    def saved_notes(self) -> list[str]:
        """Those of the run that made the result which this one reuses."""
        record = self.saved.load() if self.saved and self.is_saved() else None
        return record.notes if record else []

    def is_goal(self) -> bool:
        """Whether the run must end with this result, even if no later stage reads it."""
        return self.is_wanted()

    def is_saved(self) -> bool:
        return bool(self.saved and self.saved.load())

    def needs(self) -> Sequence["Stage"]:
        """The earlier stages whose results this one reads."""
        return ()

    def files(self) -> Sequence[Path]:
        """The files in the output folder that it may replace."""
        return [self.saved.path] if self.saved else []

    def conflict(self, runs: bool) -> str | None:
        """What the run would replace or outdate. `runs` says whether this stage will run."""
        return None

    def enforce(self) -> None:  # noqa: B027
        """Raise if the run must not go on from this stage's result, new or saved."""


def stages_left(stages: Sequence[Stage]) -> list[Stage]:
    """The stages that a run still needs. One whose result is gone runs only if another needs it."""
    needed = {stage for stage in stages if stage.is_goal()}
    left: list[Stage] = []
    for stage in reversed(stages):
        if stage in needed and not stage.is_saved():
            left.insert(0, stage)
            needed.update(stage.needs())
    return left


def refuse_conflicts(stages: Sequence[Stage], left: Sequence[Stage]) -> None:
    """Raise if the run would replace a finished result. Only overwrite=true allows that."""
    for stage in reversed(stages):
        if conflict := stage.conflict(runs=stage in left):
            raise SmoothError(f"{conflict}\nChoose another output_dir, or set overwrite=true.")
