"""A walk's tasks, and what runs them on one worker."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ray_smooth.checkpoint.shards import Shards
from ray_smooth.errors import SmoothError
from ray_smooth.streaming.workspace import Visit, Workspace
from ray_smooth.utils.keeping import keep, kept
from ray_smooth.utils.notes import collecting


@dataclass(frozen=True)
class Lane:
    """States that pass from each layer's worker to the next one's, apart from all others."""

    part: str
    name: str
    load: Path | None = field(default=None, compare=False)  # where a resumed walk finds them
    save: Path | None = field(default=None, compare=False)


@dataclass(frozen=True)
class LayerTask:
    """All that a walk does with one layer, or with a few. Their tensors are read once."""

    place: str  # such as the layer's name
    visits: Mapping[str, Visit]  # by the part of the walk
    lanes: Sequence[Lane]

    @property
    def name(self) -> str:
        return f"{', '.join(self.visits)} {self.place}"

    def reads(self) -> list[Shards]:
        return [shards for visit in self.visits.values() for shards in visit.reads()]


@dataclass
class Outcome:
    """What became of one visit."""

    result: Any = None
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0


class Walker:
    """For each task, it gets `begin`, then `advance` for each lane, and then `finish`."""

    def __init__(self, device: torch.device) -> None:
        self._space = Workspace(device)

    def begin(self, task: LayerTask, following: LayerTask | None) -> None:
        """`following` is this worker's next task, whose tensors it reads meanwhile."""
        self._visits, self._outcomes = task.visits, {part: Outcome() for part in task.visits}
        self._space.begin(task.reads(), following.reads() if following else ())

    def advance(self, lane: Lane, state: Any) -> Any:
        if lane.load and (state := kept(lane.load)) is None:
            raise SmoothError(f"{lane.load} is damaged. Run the same command again.")
        state = self._call(lane.part, self._visits[lane.part].advance, lane.name, state)
        if lane.save:
            keep(lane.save, state)
        return state

    def finish(self) -> dict[str, Outcome]:
        for part, visit in self._visits.items():
            self._space.drop_decoded()
            self._outcomes[part].result = self._call(part, visit.finish)
        return self._outcomes

    def _call(self, part: str, method: Callable[..., Any], *args: Any) -> Any:
        outcome, start = self._outcomes[part], time.monotonic()
        with collecting(silent=True, into=outcome.notes), torch.no_grad():
            found = method(self._space, *args)
        outcome.seconds += time.monotonic() - start
        return found
