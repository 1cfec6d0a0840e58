"""Runs the collectors and the reducer over a corpus."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ray

from ray_smooth.actors.dispatch import dispatch, give_up
from ray_smooth.actors.reducer import Reducer
from ray_smooth.actors.replicas import engines
from ray_smooth.actors.waiting import ActorLost, ReducerLost, results
from ray_smooth.engines.calibration import Calibration
from ray_smooth.engines.rank import Rank
from ray_smooth.settings.schema import Cluster
from ray_smooth.stages.tasks import Done, Task, Workers, run_chunks

log = logging.getLogger(__name__)


def collect(
    workers: Workers, calibration: Calibration, cluster: Cluster, retried: Callable[[], None]
) -> int:
    """Run a calibration, and return the reducer's number of messages. Lost actors are replaced."""
    spec, folder, timeout = calibration.engine, calibration.folder, cluster.timeout_seconds
    wanted, chunks = calibration.settings.engine.replicas, len(calibration.corpus.chunks)
    with engines(Rank, spec, folder, wanted, chunks, cluster) as groups:

        def execute(reducer: Any, tasks: Sequence[Task], done: Done) -> None:
            # The reducer holds every message that comes before its turn, so few may run ahead.
            submit = partial(_submit, reducer, timeout / 2)
            dispatch(groups, tasks, submit, done, retried, ahead=3 * len(groups))

        tries = 0
        while True:
            reducer = Reducer.remote(*calibration.reduction_arguments)  # type: ignore[attr-defined]
            try:
                # With nothing to resume, the engines need not wait for the reducer to start.
                resumes = [reducer.resume.remote()] if calibration.totals.exists() else []
                merged = sum(results(resumes, timeout))
                run_chunks(workers, calibration, merged, partial(execute, reducer))
                return results([reducer.save.remote(folder, calibration.manifest)], timeout)[0]
            except (ActorLost, ReducerLost) as cause:
                if (tries := tries + 1) > cluster.retries:
                    raise give_up("the reducer", tries, cause) from cause
                log.warning("Lost the reducer (%s). Replacing it.", cause)
                retried()
            finally:
                ray.kill(reducer)


def _submit(reducer: Any, timeout: float, collector: Any, task: Task) -> Any:
    call = collector.collect.options(name=task.name)
    return call.remote(reducer, timeout, task.function, *task.args)
