"""What the stages share: tasks, the workers that run them, and the loop that keeps a journal."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.calibration import Calibration, sampling
from ray_smooth.engines.rank import Rank
from ray_smooth.run.journal import Journal
from ray_smooth.settings.schema import Cluster
from ray_smooth.utils.files import describe
from ray_smooth.utils.notes import collecting, note
from ray_smooth.utils.progress import Progress
from ray_smooth.utils.records import Listing

log = logging.getLogger(__name__)

_COUNTED = {"search": "sites_searched", "convert": "bytes_written"}  # their metrics


@dataclass(frozen=True)
class Task:
    """One call of `function`. It carries all that it needs, and no more of the model than that."""

    name: str  # for the dashboard, the log and the journal
    function: Callable[..., Any]
    args: tuple[Any, ...]
    size: int = 1  # in the units of the stage's progress


Done = Callable[[Task, Any], None]  # gets each task's result, in the caller's thread


@dataclass(frozen=True)
class Pool:
    """The workers that a stage asks for."""

    wanted: int | None  # None: as many as there is room for
    most: int
    memory: int  # of each, in bytes
    gpu: bool = False  # if the cluster has any


class Workers(Protocol):
    """Runs the stages' tasks: on Ray in a job, and in the same process in tests."""

    @property
    def retries(self) -> int:
        """The actors that were lost and replaced since `begin`."""

    @property
    def device(self) -> str:
        """The kind that engines get: "cuda" or "cpu"."""

    def begin(self, run: str, cluster: Cluster) -> None:
        """Get ready for a run that has work to do."""

    def check_storage(self, files: Mapping[Path, int], output: Path) -> None:
        """Raise unless every node sees `files` at these sizes, and can write to `output`."""

    def run(self, tasks: Sequence[Task], pool: Pool, done: Done) -> None:
        """Call `task.function(*task.args, device)` for each task, in any order."""

    def collect(self, calibration: Calibration) -> int:
        """Run a calibration on its collectors and a reducer. Returns the reducer's messages."""

    def serve(self, engine: EngineSpec, task: Task) -> Any:
        """Start a `Server` for each rank, and call `task.function(server, *task.args)` on all."""

    def set_metric(self, name: str, value: float, stage: str = "all") -> None: ...


@contextmanager
def progress(
    workers: Workers, label: str, total: int, unit: str, done: int = 0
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
        with Progress(label, total, unit, done, publish) as bar:
            yield bar
    finally:
        workers.set_metric("stage", 0, label)


def list_written(workers: Workers, paths: Iterable[Path], pool: Pool) -> Listing:
    """Each file's entry for a record. The workers read them, side by side."""
    tasks = [Task(f"digest {path.parent.name}/{path.name}", _describe, (path,)) for path in paths]
    listing: Listing = {}
    workers.run(tasks, pool, lambda task, entry: listing.update({task.args[0].name: entry}))
    return dict(sorted(listing.items()))


def _describe(path: Path, device: object) -> dict[str, Any]:
    return describe(path, with_time=True)


def run_tasks(
    workers: Workers,
    tasks: Sequence[Task],
    pool: Pool,
    *,
    label: str,
    unit: str,
    journal: Journal | None = None,
    watch: Callable[[Any], None] = lambda _: None,
) -> dict[str, Any]:
    """Run the tasks that the journal lacks, and return their results by name."""
    left = [task for task in tasks if not (journal and journal.has(task.name))]
    total, results = sum(task.size for task in tasks), {}
    with progress(workers, label, total, unit, total - sum(task.size for task in left)) as bar:

        def done(task: Task, outcome: tuple[Any, list[str]]) -> None:
            results[task.name], notes = outcome
            note(*notes)
            if journal:
                journal.mark(task.name)
            watch(results[task.name])
            bar.advance(task.size)

        workers.run(
            [replace(t, function=partial(_with_notes, t.function)) for t in left], pool, done
        )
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
