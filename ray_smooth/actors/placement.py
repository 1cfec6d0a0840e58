"""Sizes groups of actors to the cluster, and reserves room for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_smooth.config import Cluster
from ray_smooth.errors import SmoothError


@dataclass(frozen=True)
class Share:
    """What one actor gets. With `cpus` at 0, actors outnumber the cores and take turns."""

    cpus: int
    gpus: int
    memory: int

    @property
    def threads(self) -> int:
        return max(self.cpus, 1)

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"


def uses_gpus(cluster: Cluster) -> bool:
    return cluster.device == "cuda" or (cluster.device == "auto" and _total("GPU") > 0)


def pool_size(wanted: int | None, tasks: int, gpu: bool, memory: int) -> int:
    """By default, as many actors as there is work and room for."""
    fit = sum(
        min(int(node.get("GPU" if gpu else "CPU", 0)), int(node.get("memory", 0)) // max(memory, 1))
        for node in _nodes()
    )
    return max(min(wanted or fit, tasks), 1)


def share(actors: int, gpu: bool, memory: int = 0) -> Share:
    """An equal part of the cores for each of `actors`, such that all of them fit their nodes."""
    nodes = [node for node in _nodes() if node.get("GPU" if gpu else "CPU")]
    cores = [int(node.get("CPU", 0)) for node in nodes]
    cpus = 1 if gpu else max(cores, default=1)
    while cores and cpus and sum(count // cpus for count in cores) < actors:
        cpus -= 1
    roomiest = max((int(node.get("memory", 0)) for node in nodes), default=memory)
    return Share(cpus, int(gpu), min(memory, roomiest))


@contextmanager
def actors(
    kind: Any, count: int, each: Share, wait_seconds: float, *args: Any
) -> Iterator[list[Any]]:
    """`count` actors in one placement group. Leaving the block frees their devices."""
    bundle = {"CPU": each.cpus, "GPU": each.gpus, "memory": max(each.memory, 1)}
    group = placement_group([{name: size for name, size in bundle.items() if size}] * count)
    handles: list[Any] = []
    try:
        if not group.wait(wait_seconds):
            free = ray.available_resources()
            raise SmoothError(
                f"The cluster found no room within {wait_seconds:g} s for {count} actors of "
                f"{each.gpus} GPU, {each.cpus} CPU and {each.memory / 2**30:.1f} GiB each. Free: "
                f"{free.get('GPU', 0):g} GPU, {free.get('CPU', 0):g} CPU and "
                f"{free.get('memory', 0) / 2**30:.1f} GiB. Add nodes, ask for fewer ranks, "
                "replicas or actors, or raise cluster.wait_seconds."
            )
        for index in range(count):
            options = kind.options(
                num_cpus=each.cpus,
                num_gpus=each.gpus,
                memory=each.memory or None,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
            )
            handles.append(options.remote(each.threads, *args))
        yield handles
    finally:
        for handle in handles:
            ray.kill(handle)
        remove_placement_group(group)


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _total(resource: str) -> float:
    return sum(node.get(resource, 0) for node in _nodes())
