"""Decides which stages a run still needs, from what its output folder holds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeVar

from ray_smooth.errors import SmoothError


class Resumable(ABC):
    """Work whose result is saved, so that a later run need not repeat it."""

    @abstractmethod
    def is_goal(self) -> bool:
        """Whether the run must end with this result, even if no later stage reads it."""

    @abstractmethod
    def is_saved(self) -> bool:
        """Whether the output folder holds the result of this run's inputs."""

    def needs(self) -> Sequence["Resumable"]:
        """The earlier work whose results this one reads."""
        return ()

    def conflict(self, runs: bool) -> str | None:
        """What the run would replace or outdate. `runs` says whether this work will be done."""
        return None


Work = TypeVar("Work", bound=Resumable)


def stages_left(stages: Sequence[Work]) -> list[Work]:
    """The stages that a run still needs. One whose result is gone runs only if another needs it."""
    needed: set[Resumable] = {stage for stage in stages if stage.is_goal()}
    left: list[Work] = []
    for stage in reversed(stages):
        if stage in needed and not stage.is_saved():
            left.insert(0, stage)
            needed.update(stage.needs())
    return left


def refuse_conflicts(stages: Sequence[Work], left: Sequence[Work]) -> None:
    """Raise if the run would replace a finished result. Only overwrite=true allows that."""
    for stage in reversed(stages):
        if conflict := stage.conflict(runs=stage in left):
            raise SmoothError(f"{conflict}\nChoose another output_dir, or set overwrite=true.")
