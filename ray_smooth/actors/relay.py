"""Runs a walk on the pool's workers. They take the layers in turn, and pass the states on."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from ray_smooth.actors.dispatch import give_up
from ray_smooth.actors.group import ActorGroup
from ray_smooth.actors.placement import NoRoom
from ray_smooth.actors.waiting import ActorLost, results
from ray_smooth.stages.tasks import Route, Visited
from ray_smooth.stages.walker import Lane, LayerTask, Walker

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 10.0  # for all the workers to find room, before it begins with fewer


def relay(
    groups: Sequence[ActorGroup], route: Route, done: Visited, retried: Callable[[], None]
) -> None:
    """The later layers wait for a lost worker's states, so all start again from the saved ones."""
    failures: Counter[str] = Counter()
    while tasks := route():
        walk = _Walk(done)
        try:
            with _starting(groups) as placed:
                return walk.run(tasks, placed)
        except ActorLost as cause:
            task, lost, _ = walk.running[0]
            for group in groups:
                group.close()
            failures[task.name] += 1
            if failures[task.name] > lost.cluster.retries:
                raise give_up(task.name, failures[task.name], cause) from cause
            log.warning("Lost %s in %s (%s). Replacing it.", lost.label, task.name, cause)
            retried()


class _Walk:
    """Ray runs each actor's calls in order, and each call once its states have come."""

    def __init__(self, done: Visited) -> None:
        self._done = done
        self._states: dict[Lane, Any] = {}  # a reference to each lane's latest
        self.running: deque[tuple[LayerTask, ActorGroup, list[Any]]] = deque()

    def run(self, tasks: Sequence[LayerTask], placed: Callable[[], list[ActorGroup]]) -> None:
        walkers: list[ActorGroup] = []
        promised: dict[int, ActorGroup] = {}  # the tasks whose tensors a worker is reading ahead
        for index, task in enumerate(tasks):
            for new in (group for group in placed() if group not in walkers):
                new.actors[0].keep.remote(Walker)
                walkers.append(new)
            idle = (group for group in walkers if group not in promised.values())
            group, later = promised.pop(index, None) or next(idle), index + len(walkers)
            promised[later] = group
            self._submit(group, task, tasks[later] if later < len(tasks) else None)
            if len(self.running) >= 2 * len(walkers):
                self._finish_oldest()
        while self.running:
            self._finish_oldest()
        for group in walkers:
            group.actors[0].keep.remote(None)

    def _submit(self, group: ActorGroup, task: LayerTask, following: LayerTask | None) -> None:
        step = group.actors[0].step.options(name=task.name)
        calls = [step.remote(Walker.begin, task, following)[1]]
        for lane in task.lanes:
            self._states[lane], call = step.remote(Walker.advance, lane, self._states.get(lane))
            calls.append(call)
        self.running.append((task, group, [*calls, step.remote(Walker.finish)[0]]))

    def _finish_oldest(self) -> None:
        """It waits for no other task, so if it makes no progress, its own worker hangs."""
        task, group, calls = self.running[0]
        for call in calls:
            (outcomes,) = results([call], group.cluster.timeout_seconds, pulse=group.pulse.read)
        self.running.popleft()
        self._done(task, outcomes)


@contextmanager
def _starting(groups: Sequence[ActorGroup]) -> Iterator[Callable[[], list[ActorGroup]]]:
    """Gives a function that lists the groups which have found room so far, at least one."""
    over = threading.Event()

    def check() -> None:
        if over.is_set():
            raise NoRoom("The walk is over.")

    def begin(group: ActorGroup) -> None:
        if not group.actors:
            group.start(check)

    def placed() -> list[ActorGroup]:
        while True:
            for start in [start for start in starts if start.done() and start.exception()]:
                if len(starts) == 1 or not isinstance(start.exception(), NoRoom):
                    start.result()
                log.warning("Going on without %s, which found no room.", starts.pop(start).label)
            if ready := [g for start, g in starts.items() if start.done() and g.actors]:
                return ready
            wait(starts, return_when=FIRST_COMPLETED)

    with ThreadPoolExecutor(len(groups)) as threads:
        starts = {threads.submit(begin, one): one for one in groups}
        try:
            wait(starts, _PATIENCE_SECONDS)
            yield placed
        finally:
            over.set()
