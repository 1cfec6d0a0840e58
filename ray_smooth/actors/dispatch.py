"""Hands tasks to whichever group of actors is free, and gives a lost group's task to the next."""

import heapq
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from ray_smooth.actors.group import ActorGroup
from ray_smooth.actors.placement import NoRoom
from ray_smooth.actors.waiting import ActorHung, ActorLost, results
from ray_smooth.errors import SmoothError
from ray_smooth.stages.tasks import Done, Task

log = logging.getLogger(__name__)

_SLOWER, _LEAST_TIMEOUT_SECONDS = 10, 600.0

Submit = Callable[[Any, Task], Any]  # starts a task on one actor, and returns the call


def dispatch(
    groups: Sequence[ActorGroup],
    tasks: Sequence[Task],
    submit: Submit,
    done: Done,
    retried: Callable[[], None],
    ahead: int | None = None,
) -> None:
    """Run each task on all the actors of one group, and give the first one's result to `done`.

    With `ahead`, no task starts more than that many places after the oldest unfinished one. All
    then wait for a hung task, so it is judged by the time that the others took.
    Each group has a thread, so that one which loads a model again holds nobody up.
    """
    scheduler = _Scheduler(tasks, submit, len(groups), ahead, retried)
    threads = [
        threading.Thread(target=scheduler.serve, args=(group,), daemon=True) for group in groups
    ]
    try:
        for thread in threads:
            thread.start()
        for _ in tasks:
            outcome = scheduler.outcomes.get()
            if isinstance(outcome, Exception):
                raise outcome
            done(tasks[outcome[0]], outcome[1])
    finally:
        scheduler.close()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


def give_up(what: str, tries: int, cause: Exception) -> SmoothError:
    return SmoothError(
        f"Gave up on {what} after {tries} tries: {cause}.\nFinished work is saved, so the same "
        "command goes on from there. The actors' logs are on the Ray dashboard."
    )


class _Closed(Exception):
    pass


class _Scheduler:
    def __init__(
        self,
        tasks: Sequence[Task],
        submit: Submit,
        groups: int,
        ahead: int | None,
        retried: Callable[[], None],
    ) -> None:
        self.outcomes: SimpleQueue[tuple[int, Any] | Exception] = SimpleQueue()
        self._tasks, self._submit, self._groups = tasks, submit, groups
        self._ahead, self._retried = ahead or len(tasks), retried
        self._waiting = list(range(len(tasks)))  # a heap
        self._running: set[int] = set()
        self._failures: dict[str, list[float]] = {}
        self._alike, self._slowest = ahead is not None, 0.0
        self._changed, self._closed = threading.Condition(), False

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def serve(self, group: ActorGroup) -> None:
        try:
            with suppress(_Closed):
                while True:
                    self._one_task(group)
        except NoRoom as error:
            with self._changed:
                self._groups -= 1
                if not self._groups:
                    self.outcomes.put(error)
                    return
            log.warning("Going on without %s, which found no room.", group.label)
        except Exception as error:
            self.outcomes.put(error)

    def _one_task(self, group: ActorGroup) -> None:
        index = None
        try:
            if not group.actors:
                group.start(self._check)
            index = self._take()
            calls = [self._submit(actor, self._tasks[index]) for actor in group.actors]
            start = time.monotonic()
            found = results(calls, self._timeout(group), self._check, group.pulse.read)
        except ActorLost as cause:
            what = f"starting {group.label}" if index is None else self._tasks[index].name
            failures = self._failures.setdefault(what, [])
            # A lost node takes idle groups with it, and the task meets them one after the other.
            if not failures or isinstance(cause, ActorHung) or group.started > failures[-1]:
                failures.append(time.monotonic())
            group.close()
            if len(failures) > group.cluster.retries:
                raise give_up(what, len(failures), cause) from cause
            log.warning("Lost %s in %s (%s). Replacing it.", group.label, what, cause)
            self._retried()
            if index is not None:
                self._give_back(index, again=True)
        else:
            self._slowest = max(self._slowest, time.monotonic() - start)
            self.outcomes.put((index, found[0]))
            self._give_back(index, again=False)

    def _timeout(self, group: ActorGroup) -> float:
        limit = group.cluster.timeout_seconds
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
