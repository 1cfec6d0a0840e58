"""A walk over the layers on many workers: the stages' parts in it, and where it goes on."""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray_smooth.errors import GateError
from ray_smooth.run.journal import Journal
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Pool, Workers, progress
from ray_smooth.stages.walker import Lane, LayerTask, Outcome
from ray_smooth.streaming.workspace import Visit
from ray_smooth.utils.keeping import keep, kept
from ray_smooth.utils.notes import collecting, note

log = logging.getLogger(__name__)

_SAVED_SHARE, _ALWAYS_SAVED_BYTES = 0.25, 1 << 25  # of a layer's bytes may go to saving states
_MOST_UNSAVED_LAYERS = 8


@dataclass
class Part:
    """One stage's work in a walk. Its places are layers, runs of them, or other tensors."""

    name: str
    unit: str
    pool: Pool
    journal: Journal
    sizes: Mapping[str, int]  # by place, in order, in the units of its progress
    visit: Callable[[str], Visit]
    conclude: Callable[[Mapping[str, Any]], None]  # gets each place's result
    lanes: Sequence[str] = ()  # if it has any, each place needs the states of the one before
    saves_every: int = 1  # so many places, those states
    stands: Callable[[str, Any], bool] = lambda place, result: True  # asked of saved results
    watch: Callable[[Any], None] = lambda result: None
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0  # that the workers spent on it


class WalkingStage(Stage):
    """A stage that can share one reading of the model with others."""

    @abstractmethod
    def part(self, workers: Workers, earlier: Sequence[Part]) -> Part:
        """Its work in a walk that has these earlier stages' parts, if any."""

    def can_join(self) -> bool:
        """Whether it may run beside an earlier stage whose result is not there yet."""
        return True

    def run(self, workers: Workers) -> None:
        walk_together(workers, [self])


def saves_every(state_bytes: float, layer_bytes: float) -> int:
    allowed = max(_SAVED_SHARE * layer_bytes, _ALWAYS_SAVED_BYTES)
    return min(max(math.ceil(state_bytes / allowed), 1), _MOST_UNSAVED_LAYERS)


def walk_together(workers: Workers, stages: Sequence[WalkingStage]) -> list[float]:
    """Run the stages in one walk, and return each one's share of the workers' time."""
    parts: list[Part] = []
    for stage in stages:
        with collecting(into=stage.notes):
            parts.append(stage.part(workers, parts))
        parts[-1].notes = stage.notes
    run_walk(workers, parts)
    total = sum(part.seconds for part in parts)
    return [part.seconds / total if total else 1 / len(parts) for part in parts]


def run_walk(workers: Workers, parts: Sequence[Part]) -> None:
    """Visit the places that the journals lack, and conclude each part in turn."""
    courses = {part.name: _Course(part) for part in parts}
    # Those with lanes fix the order.
    ordered = sorted(parts, key=lambda part: not part.lanes)
    places = dict.fromkeys(place for part in ordered for place in part.sizes)

    def left() -> list[LayerTask]:
        lanes = {name: course.left() for name, course in courses.items()}
        tasks = []
        for place in places:
            if own := [name for name in courses if place in lanes[name]]:
                visits = {name: courses[name].part.visit(place) for name in own}
                passed = [lane for name in own for lane in lanes[name][place]]
                tasks.append(LayerTask(place, visits, passed))
        return tasks

    with ExitStack() as stack:
        bars = {}
        for name, course in reversed(courses.items()):
            sizes = course.part.sizes
            counts = sum(sizes.values()), course.part.unit, sum(map(sizes.__getitem__, course.done))
            quiet = name != parts[0].name  # they advance together
            bars[name] = stack.enter_context(progress(workers, name, *counts, quiet))

        def done(task: LayerTask, outcomes: Mapping[str, Outcome]) -> None:
            for name, outcome in outcomes.items():
                if task.place not in courses[name].done:
                    bars[name].advance(courses[name].part.sizes[task.place])
                courses[name].finish(task.place, outcome)

        try:
            workers.walk(left, _for_all([part.pool for part in parts]), done)
        except GateError:  # the same command would fail again
            for part in parts:
                part.journal.discard()
            raise
    for course in courses.values():
        course.conclude()


def _for_all(pools: Sequence[Pool]) -> Pool:
    wanted = min((pool.wanted for pool in pools if pool.wanted), default=None)
    return Pool(wanted, max(pool.most for pool in pools), max(pool.memory for pool in pools))


class _Course:
    """How far a part has come, in this run and in earlier ones."""

    def __init__(self, part: Part) -> None:
        self.part, self._places = part, list(part.sizes)
        self._saving = self._places[part.saves_every - 1 : -1 : part.saves_every]
        self.done: dict[str, tuple[Any, list[str]]] = {}  # each place's result and notes
        for place in self._places:
            saved = kept(part.journal.file(place))
            if saved and part.stands(place, saved[0]):
                self.done[place] = saved
            else:
                part.journal.file(place).unlink(missing_ok=True)

    def left(self) -> dict[str, list[Lane]]:
        """The places to visit, each with its lanes."""
        part, missing = self.part, [place for place in self._places if place not in self.done]
        if not part.lanes or not missing:
            return {place: [] for place in missing}
        earlier = self._places[: self._places.index(missing[0])]
        last = next(filter(self._has_states, reversed(earlier)), None)
        places = self._places[self._places.index(last) + 1 if last else 0 :]
        if last:
            log.info("%s: going on at %s.", part.name, places[0])

        def lane(name: str, place: str) -> Lane:
            load = self._states(last, name) if last and place == places[0] else None
            save = self._states(place, name) if place in self._saving else None
            return Lane(part.name, name, load, save)

        return {place: [lane(name, place) for name in part.lanes] for place in places}

    def finish(self, place: str, outcome: Outcome) -> None:
        part = self.part
        part.seconds += outcome.seconds
        part.watch(outcome.result)
        self.done[place] = outcome.result, outcome.notes
        keep(part.journal.file(place), self.done[place])
        if place in self._saving:
            for earlier in self._saving[: self._saving.index(place)][-1:]:
                for name in part.lanes:
                    self._states(earlier, name).unlink(missing_ok=True)

    def conclude(self) -> None:
        with collecting(into=self.part.notes):
            for place in self._places:
                note(*self.done[place][1])
            self.part.conclude({place: self.done[place][0] for place in self._places})

    def _states(self, place: str, lane: str) -> Path:
        return self.part.journal.file(f"{lane} after {place}")

    def _has_states(self, place: str) -> bool:
        return all(kept(self._states(place, lane)) is not None for lane in self.part.lanes)
