"""What the stages share: tasks, and the workers that run them."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.calibration import Calibration, sampling
from ray_smooth.engines.rank import Rank
from ray_smooth.settings.schema import Cluster
from ray_smooth.stages.walker import LayerTask, Outcome
from ray_smooth.utils.notes import collecting, note
from ray_smooth.utils.progress import Progress

log = logging.getLogger(__name__)

_COUNTED = {"search": "sites_searched", "convert": "bytes_written"}  # their metrics


@dataclass(frozen=True)
class Task:
    """One call of `function`. It carries all that it needs, and no more of the model than that."""

    name: str  # for the dashboard and the log
    function: Callable[..., Any]
    args: tuple[Any, ...]
    size: int = 1  # in the units of the stage's progress


Done = Callable[[Task, Any], None]  # gets each task's result, in the caller's thread
Route = Callable[[], Sequence[LayerTask]]  # the tasks that a walk has left
Visited = Callable[[LayerTask, Mapping[str, Outcome]], None]


@dataclass(frozen=True)
class Pool:
    """The workers that a stage asks for. Each gets a GPU, if the cluster has any."""

    wanted: int | None  # None: as many as there is room for
    most: int
    memory: int  # of each on a CPU, in bytes


class Workers(Protocol):
    """Runs the stages' tasks: on Ray in a job, and in the same process in tests."""

    @property
    def retries(self) -> int:
        """The actors that were lost and replaced since `begin`."""

    @property
    def device(self) -> str:
        """The kind that engines get: "cuda" or "cpu"."""

    @property
    def memory(self) -> float:
        """What the smallest device has, in bytes. It is infinite if that is unknown."""

    def begin(self, run: str, cluster: Cluster) -> None:
        """Get ready for a run that has work to do."""

    def check_storage(self, files: Mapping[Path, int], output: Path) -> None:
        """Raise unless every node sees `files` at these sizes, and can write to `output`."""

    def run(self, tasks: Sequence[Task], pool: Pool, done: Done) -> None:
        """Call `task.function(*task.args, device)` for each task, in any order."""

    def walk(self, route: Route, pool: Pool, done: Visited) -> None:
        """Give the tasks to a `Walker` on each worker, and their outcomes to `done`, in order.

        Each lane's states go from one task to the next. After a loss, it asks for the route again.
        """

    def collect(self, calibration: Calibration) -> int:
        """Run a calibration on its collectors and a reducer. Returns the reducer's messages."""

    def serve(self, engine: EngineSpec, task: Task) -> Any:
        """Start a `Server` for each rank, and call `task.function(server, *task.args)` on all."""

    def write(
        self,
        kind: type,
        engine: EngineSpec,
        replicas: int | None,
        tasks: Sequence[Task],
        done: Done,
    ) -> None:
        """The same for many tasks, which the replicas of a `kind` of rank share."""

    def set_metric(self, name: str, value: float, stage: str = "all") -> None: ...


@contextmanager
def progress(
    workers: Workers, label: str, total: int, unit: str, done: int = 0, quiet: bool = False
) -> Iterator[Progress]:
    """Show how far a stage is, in the log and as metrics."""

    def publish(done: int, rate: float) -> None:
        workers.set_metric("progress", done / max(total, 1), label)
        if label == "calibrate":
            workers.set_metric("tokens_per_second", rate)
        elif label in _COUNTED:
            workers.set_metric(_COUNTED[label], done)

    workers.set_metric("stage", 1, label)
    try:
        with Progress(label, total, unit, done, publish, quiet) as bar:
            yield bar
    finally:
        workers.set_metric("stage", 0, label)


def run_tasks(
    workers: Workers, tasks: Sequence[Task], pool: Pool, *, label: str, unit: str
) -> dict[str, Any]:
    """Run the tasks, and return their results by name."""
    results = {}
    with progress(workers, label, sum(task.size for task in tasks), unit) as bar:

        def done(task: Task, outcome: tuple[Any, list[str]]) -> None:
            results[task.name], notes = outcome
            note(*notes)
            bar.advance(task.size)

        noting = [replace(task, function=partial(_with_notes, task.function)) for task in tasks]
        workers.run(noting, pool, done)
    return results


def _with_notes(function: Callable[..., Any], *args: Any) -> tuple[Any, list[str]]:
    """Runs on a worker, whose own log the user may never see."""
    with collecting(silent=True) as notes:
        return function(*args), notes


def run_chunks(
    workers: Workers,
    calibration: Calibration,
    merged: int,
    execute: Callable[[Sequence[Task], Done], None],
) -> None:
    """Have `execute` run a task on a collector for each chunk after the first `merged`."""
    corpus, tasks = calibration.corpus, []
    if merged:
        log.info("Going on after %d of %d chunks.", merged, len(corpus.chunks))
    for chunk in corpus.chunks[merged:]:
        arguments = chunk, sampling(calibration.settings, corpus, chunk)
        tasks.append(Task(f"calibrate chunk {chunk.number}", Rank.collect, arguments, chunk.tokens))
    done = sum(chunk.tokens for chunk in corpus.chunks[:merged])
    with progress(workers, "calibrate", corpus.tokens, "tokens", done) as bar:
        execute(tasks, lambda task, _: bar.advance(task.size))
