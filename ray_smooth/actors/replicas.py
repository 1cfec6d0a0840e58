"""The replicas of an engine: groups of collectors, each of which holds one rank."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ray

from ray_smooth.actors import placement
from ray_smooth.actors.collector import Collector, RankInfo, rank_environments
from ray_smooth.actors.dispatch import dispatch
from ray_smooth.actors.group import ActorGroup, Check
from ray_smooth.actors.waiting import ActorHung, results
from ray_smooth.engines.base import EngineSpec
from ray_smooth.errors import SmoothError
from ray_smooth.settings.schema import Cluster
from ray_smooth.stages.tasks import Done, Task
from ray_smooth.utils.progress import duration, size
from ray_smooth.utils.scratch import scratch

log = logging.getLogger(__name__)

_SLOWEST_READ = 50e6  # bytes a second, from storage that all the ranks share
_REPORT_SECONDS = 180.0

Load = Callable[["Replica", Check], None]  # starts an engine on a replica's actors


class Replica(ActorGroup):
    """The ranks of one engine."""

    def __init__(
        self,
        number: int,
        ranks: int,
        each: placement.Resources,
        cluster: Cluster,
        load: Load | None = None,
    ) -> None:
        super().__init__(Collector, f"replica {number}", ranks, each, cluster)
        self._load = load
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
        if self._load:
            self._load(self, check)


def replicas(
    wanted: int | None, most: int, ranks: int, cluster: Cluster, load: Load | None = None
) -> list[Replica]:
    """Plan the replicas of an engine."""
    gpu = placement.uses_gpus(cluster)
    count = min(wanted or placement.replicas_that_fit(ranks, gpu), most)
    each = placement.share(count * ranks, gpu)
    return [Replica(number, ranks, each, cluster, load) for number in range(count)]


@contextmanager
def engines(
    kind: type, spec: EngineSpec, folder: Path, wanted: int | None, most: int, cluster: Cluster
) -> Iterator[list[Replica]]:
    """Replicas that load the model as they start. Each actor then holds a `kind` of rank."""
    with scratch("ranks") as meetings, ExitStack() as stack:
        shared = [ray.put((kind, spec))]

        def load(replica: Replica, check: Check) -> None:
            meeting = f"{meetings}/{uuid.uuid4().hex}"
            starts = (actor.start.options(name=f"load {spec.name}") for actor in replica.actors)
            calls = [start.remote(shared, folder, meeting) for start in starts]
            wait_for_load(calls, replica.label, spec.size, cluster, check)

        groups = replicas(wanted, most, spec.ranks, cluster, load)
        for group in groups:
            stack.callback(group.close)
        yield groups


def wait_for_load(
    calls: list[Any], label: str, weights: int, cluster: Cluster, check: Check
) -> None:
    """Wait for longer the larger the model is, and say so now and then. A hung load is final."""
    limit = cluster.timeout_seconds + weights / _SLOWEST_READ
    start = reported = time.monotonic()

    def watch() -> None:
        nonlocal reported
        check()
        if (now := time.monotonic()) - reported >= _REPORT_SECONDS:
            reported, times = now, (duration(now - start), duration(limit))
            log.info(
                "%s is still loading %s, after %s of at most %s.", label, size(weights), *times
            )

    try:
        results(calls, limit, watch)
    except ActorHung:
        raise SmoothError(
            f"The model did not load in {label} within {duration(limit)}, and another try would "
            "take as long. The actors' logs show how far it came. Put it on faster storage, or "
            "raise cluster.timeout_seconds."
        ) from None


def call_ranks(
    kind: type,
    spec: EngineSpec,
    wanted: int | None,
    tasks: Sequence[Task],
    done: Done,
    cluster: Cluster,
    retried: Callable[[], None],
) -> None:
    """Run each task on all the ranks of one replica, and give `done` the first rank's result."""
    with engines(kind, spec, spec.model, wanted, len(tasks), cluster) as groups:
        dispatch(groups, tasks, _submit, done, retried)


def _submit(collector: Any, task: Task) -> Any:
    return collector.call.options(name=task.name).remote(task.function, *task.args)
