"""`Workers` on Ray: one connection, and a pool of actors that stages and a sweep's runs share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from ray_smooth.actors import placement, preflight
from ray_smooth.actors.calibration import collect
from ray_smooth.actors.cluster import connect
from ray_smooth.actors.dispatch import dispatch
from ray_smooth.actors.group import ActorGroup
from ray_smooth.actors.metrics import Metrics
from ray_smooth.actors.relay import relay
from ray_smooth.actors.replicas import call_ranks
from ray_smooth.actors.survey import device_memory
from ray_smooth.actors.worker import Worker
from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.calibration import Calibration
from ray_smooth.engines.server import Server
from ray_smooth.settings.schema import Cluster
from ray_smooth.stages.tasks import Done, Pool, Route, Task, Visited


class RayWorkers:
    """Runs tasks on Ray. It connects at the first `begin`, so a run with no work starts no Ray."""

    def __init__(self) -> None:
        self._stack, self._connected = ExitStack(), False
        self._groups: list[ActorGroup] = []
        self._each: placement.Resources | None = None
        self.retries = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def begin(self, run: str, cluster: Cluster) -> None:
        if not self._connected:
            self._adapt = self._stack.enter_context(connect(cluster))
            self._metrics = self._stack.enter_context(Metrics())
            self._stack.callback(self.release)
            self._connected = True
        self._cluster, self._metrics.run, self.retries = self._adapt(cluster), run, 0
        self.set_metric("retries", 0)
        for group in self._groups:
            group.cluster = self._cluster

    @property
    def has_gpus(self) -> bool:
        return placement.uses_gpus(self._cluster)

    @property
    def device(self) -> str:
        return "cuda" if self.has_gpus else "cpu"

    @property
    def memory(self) -> float:
        return device_memory(self._cluster, self.has_gpus)

    def check_storage(self, files: Mapping[Path, int], output: Path) -> None:
        preflight.check_nodes(files, output, self._cluster.timeout_seconds)

    def set_metric(self, name: str, value: float, stage: str = "all") -> None:
        self._metrics.set(name, value, stage)

    def collect(self, calibration: Calibration) -> int:
        self.release()  # the engines need the devices
        return collect(self, calibration, self._cluster, self._retried)

    def serve(self, engine: EngineSpec, task: Task) -> Any:
        found: list[Any] = []
        self.write(Server, engine, 1, [task], lambda _, result: found.append(result))
        return found[0]

    def write(
        self,
        kind: type,
        engine: EngineSpec,
        replicas: int | None,
        tasks: Sequence[Task],
        done: Done,
    ) -> None:
        self.release()
        call_ranks(kind, engine, replicas, tasks, done, self._cluster, self._retried)

    def run(self, tasks: Sequence[Task], pool: Pool, done: Done) -> None:
        def submit(actor: Any, task: Task) -> Any:
            return actor.call.options(name=task.name).remote(task.function, *task.args)

        if tasks:
            with self._pool(pool) as groups:
                dispatch(groups, tasks, submit, done, self._retried)

    def walk(self, route: Route, pool: Pool, done: Visited) -> None:
        with self._pool(pool) as groups:
            relay(groups, route, done, self._retried)

    @contextmanager
    def _pool(self, pool: Pool) -> Iterator[list[ActorGroup]]:
        """The present workers, if they are what the stage asks for."""
        gpu = self.has_gpus
        memory = 0 if gpu else pool.memory
        count = placement.pool_size(pool.wanted, pool.most, gpu, memory)
        each = placement.share(count, gpu, memory)
        if (len(self._groups), self._each) != (count, each):
            self.release()
            self._each = each
            self._groups = [
                ActorGroup(Worker, f"worker {n}", 1, each, self._cluster) for n in range(count)
            ]
        try:
            yield self._groups
        except BaseException:
            self.release()  # the others may still be writing
            raise

    def release(self) -> None:
        """End the pool's actors, and free their resources."""
        while self._groups:
            self._groups.pop().close()

    def _retried(self) -> None:
        self.retries += 1
        self.set_metric("retries", self.retries)
