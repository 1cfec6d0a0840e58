"""One connection to Ray, with the pool of workers that stages and a sweep's runs share."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import ray

from ray_smooth.actors import placement
from ray_smooth.actors.cluster import connect
from ray_smooth.actors.crew import Crew
from ray_smooth.actors.dispatch import Task, dispatch
from ray_smooth.actors.metrics import Metrics
from ray_smooth.actors.worker import Worker
from ray_smooth.config import Cluster
from ray_smooth.report.progress import Progress

_COUNTED = {"search": "sites_searched", "convert": "bytes_written"}


@dataclass(frozen=True)
class Pool:
    """What a stage asks for."""

    wanted: int | None
    most: int
    memory: int
    gpu: bool = False  # if the cluster has any


class Session:
    """It connects at the first `begin`, so that a run with nothing to do starts no Ray."""

    def __init__(self) -> None:
        self._stack, self._connected = ExitStack(), False
        self._crews: list[Crew] = []
        self._each: placement.Share | None = None

    def begin(self, run: str, cluster: Cluster) -> None:
        if not self._connected:
            self._adapt = self._stack.enter_context(connect(cluster))
            self.metrics = self._stack.enter_context(Metrics())
            self._stack.callback(self.release)
            self._connected = True
        self.cluster, self.metrics.run = self._adapt(cluster), run
        self.metrics.set("retries", 0)
        for crew in self._crews:
            crew.cluster = self.cluster

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def has_gpus(self) -> bool:
        return placement.uses_gpus(self.cluster)

    def retried(self) -> None:
        self.metrics.set("retries", self.metrics.get("retries") + 1)

    @contextmanager
    def progress(self, stage: str, total: int, unit: str, done: int = 0) -> Iterator[Progress]:
        def publish(done: int, rate: float) -> None:
            self.metrics.set("progress", done / max(total, 1), stage)
            if stage == "calibrate":
                self.metrics.set("tokens_per_second", rate)
            elif stage in _COUNTED:
                self.metrics.set(_COUNTED[stage], done)

        self.metrics.set("stage", 1, stage)
        try:
            with Progress(stage, total, unit, done, publish) as progress:
                yield progress
        finally:
            self.metrics.set("stage", 0, stage)

    def run(self, stage: Any, tasks: Sequence[Task], pool: Pool) -> None:
        """Call each task's method of `stage` in a worker, with the worker's device as well."""
        if not tasks:
            return
        gpu = pool.gpu and self.has_gpus
        count = placement.pool_size(pool.wanted, pool.most, gpu, 0 if gpu else pool.memory)
        each = placement.share(count, gpu, 0 if gpu else pool.memory)
        if (len(self._crews), self._each) != (count, each):
            self.release()
            self._each = each
            self._crews = [Crew(Worker, f"worker {n}", 1, each, self.cluster) for n in range(count)]
        shared = [ray.put(stage)]
        calls = [replace(t, method="call", args=(shared, t.method, *t.args)) for t in tasks]
        try:
            dispatch(self._crews, calls, self.retried)
        except BaseException:
            self.release()  # the others may still be writing
            raise

    def release(self) -> None:
        while self._crews:
            self._crews.pop().close()
