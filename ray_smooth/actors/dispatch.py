"""Hands tasks to whichever crew is free, and gives a lost crew's task to the next."""

import heapq
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from ray_smooth.actors.crew import Crew
from ray_smooth.actors.placement import NoRoom
from ray_smooth.actors.waiting import Hung, Lost, results
from ray_smooth.errors import SmoothError

log = logging.getLogger(__name__)

_SLOWER, _LEAST_TIMEOUT_SECONDS = 10, 600.0


@dataclass(frozen=True)
class Task:
    """A call of `method` on each actor of a crew."""

    name: str  # for the dashboard and the log
    method: str
    args: tuple[Any, ...]
    done: Callable[[Any], None]  # gets the first actor's result, in the dispatching thread


def dispatch(
    crews: Sequence[Crew],
    tasks: Sequence[Task],
    retried: Callable[[], None],
    ahead: int | None = None,
) -> None:
    """No task starts more than `ahead` places after the oldest unfinished one.

    Such tasks are alike, and all wait for a hung one, so it is judged by the time the others took.
    Each crew has a thread, so that one which loads a model again holds nobody up.
    """
    board = _Board(tasks, len(crews), ahead, retried)
    threads = [threading.Thread(target=board.serve, args=(crew,), daemon=True) for crew in crews]
    try:
        for thread in threads:
            thread.start()
        for _ in tasks:
            outcome = board.outcomes.get()
            if isinstance(outcome, Exception):
                raise outcome
            tasks[outcome[0]].done(outcome[1])
    finally:
        board.close()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


def give_up(what: str, tries: int, cause: Exception) -> SmoothError:
    return SmoothError(
        f"Gave up on {what} after {tries} tries: {cause}.\nFinished work is saved, so the same "
        "command goes on from there. The actors' logs are on the Ray dashboard."
    )


class _Closed(Exception):
    pass


class _Board:
    def __init__(
        self, tasks: Sequence[Task], crews: int, ahead: int | None, retried: Callable[[], None]
    ) -> None:
        self.outcomes: SimpleQueue[tuple[int, Any] | Exception] = SimpleQueue()
        self._tasks, self._crews, self._ahead, self._retried = (
            tasks,
            crews,
            ahead or len(tasks),
            retried,
        )
        self._waiting = list(range(len(tasks)))  # a heap
        self._running: set[int] = set()
        self._failures: dict[str, list[float]] = {}
        self._alike, self._slowest = ahead is not None, 0.0
        self._changed, self._closed = threading.Condition(), False

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def serve(self, crew: Crew) -> None:
        try:
            with suppress(_Closed):
                while True:
                    self._one_task(crew)
        except NoRoom as error:
            with self._changed:
                self._crews -= 1
                if not self._crews:
                    self.outcomes.put(error)
                    return
            log.warning("Going on without %s, which found no room.", crew.label)
        except Exception as error:
            self.outcomes.put(error)

    def _one_task(self, crew: Crew) -> None:
        index = None
        try:
            if not crew.actors:
                crew.start(self._check)
            index = self._take()
            task = self._tasks[index]
            methods = [getattr(actor, task.method).options(name=task.name) for actor in crew.actors]
            calls = [method.remote(*task.args) for method in methods]
            start = time.monotonic()
            found = results(calls, self._timeout(crew), self._check)
        except Lost as cause:
            what = f"starting {crew.label}" if index is None else self._tasks[index].name
            failures = self._failures.setdefault(what, [])
            # A lost node takes idle crews with it, and the task meets them one after the other.
            if not failures or isinstance(cause, Hung) or crew.started > failures[-1]:
                failures.append(time.monotonic())
            crew.close()
            if len(failures) > crew.cluster.retries:
                raise give_up(what, len(failures), cause) from cause
            log.warning("Lost %s in %s (%s). Replacing it.", crew.label, what, cause)
            self._retried()
            if index is not None:
                self._give_back(index, again=True)
        else:
            self._slowest = max(self._slowest, time.monotonic() - start)
            self.outcomes.put((index, found[0]))
            self._give_back(index, again=False)

    def _timeout(self, crew: Crew) -> float:
        limit = crew.cluster.timeout_seconds
        if self._alike and self._slowest:
            return min(limit, max(_SLOWER * self._slowest, _LEAST_TIMEOUT_SECONDS))
        return limit

    def _take(self) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._has_task())
            self._check()
            index = heapq.heappop(self._waiting)
            self._running.add(index)
            return index

    def _has_task(self) -> bool:
        oldest = min(self._running, default=len(self._tasks))
        return bool(self._waiting) and self._waiting[0] <= oldest + self._ahead

    def _give_back(self, index: int, again: bool) -> None:
        with self._changed:
            self._running.remove(index)
            if again:
                heapq.heappush(self._waiting, index)
            self._changed.notify_all()

    def _check(self) -> None:
        if self._closed:
            raise _Closed
