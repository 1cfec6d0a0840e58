"""Runs the collectors and the reducer over a corpus."""

import logging
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import ray

from ray_smooth.actors import placement
from ray_smooth.actors.collector import Collector, RankInfo, rank_environments
from ray_smooth.actors.dispatch import dispatch, give_up
from ray_smooth.actors.group import ActorGroup, Check
from ray_smooth.actors.reducer import Reducer
from ray_smooth.actors.waiting import ActorLost, ReducerLost, results
from ray_smooth.settings.schema import Cluster
from ray_smooth.stages.calibrate import Calibration
from ray_smooth.stages.tasks import Done, Task, Workers
from ray_smooth.utils.scratch import scratch

log = logging.getLogger(__name__)


class Replica(ActorGroup):
    """The ranks of one engine."""

    def __init__(
        self,
        number: int,
        ranks: int,
        each: placement.Resources,
        cluster: Cluster,
        start: Any = None,
    ) -> None:
        super().__init__(Collector, f"replica {number}", ranks, each, cluster)
        self._start_engine = start
        self.infos: list[RankInfo] = []  # by rank

    def prepare(self, check: Check) -> None:
        wait = partial(results, timeout=self.cluster.timeout_seconds, check=check)
        infos = wait([actor.info.remote() for actor in self.actors])
        variables = rank_environments(infos)
        wait([a.take_rank.remote(v) for a, v in zip(self.actors, variables, strict=True)])
        self.infos = [
            infos[i] for i in sorted(range(len(infos)), key=lambda i: int(variables[i]["RANK"]))
        ]
        if len(infos) > 1 or infos[0].gpu:
            for rank, info in enumerate(self.infos):
                device = f"GPU {info.gpu}" if info.gpu else "CPU"
                where = f"node {info.node[:8]} ({info.address}), {device}"
                log.info("%s, rank %d: %s", self.label, rank, where)
        if self._start_engine:
            wait(self._start_engine(self))


def replicas(
    wanted: int | None, most: int, ranks: int, cluster: Cluster, start: Any = None
) -> list[Replica]:
    """Plan the replicas of an engine. `start` gives the calls that start it on one's actors."""
    gpu = placement.uses_gpus(cluster)
    count = min(wanted or placement.replicas_that_fit(ranks, gpu), most)
    each = placement.share(count * ranks, gpu)
    return [Replica(number, ranks, each, cluster, start) for number in range(count)]


def collect(
    workers: Workers, calibration: Calibration, cluster: Cluster, retried: Callable[[], None]
) -> int:
    """Run a calibration, and return the reducer's number of messages. Lost actors are replaced."""
    spec, folder, timeout = calibration.engine, calibration.folder, cluster.timeout_seconds
    with scratch("ranks") as meetings, ExitStack() as stack:
        shared = [ray.put(spec)]

        def start(replica: Replica) -> list[Any]:
            meeting = f"{meetings}/{uuid.uuid4().hex}"
            calls = (actor.start.options(name=f"load {spec.name}") for actor in replica.actors)
            return [call.remote(shared, folder, meeting) for call in calls]

        wanted, chunks = calibration.settings.engine.replicas, len(calibration.corpus.chunks)
        groups = replicas(wanted, chunks, spec.ranks, cluster, start)
        for group in groups:
            stack.callback(group.close)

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
                calibration.run_chunks(workers, merged, partial(execute, reducer))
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
