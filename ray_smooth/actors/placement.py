"""Sizes groups of actors to the cluster, and reserves room for them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_smooth.config import Cluster
from ray_smooth.errors import SmoothError

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5.0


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

    @property
    def bundle(self) -> dict[str, float]:
        sizes = {"CPU": self.cpus, "GPU": self.gpus, "memory": max(self.memory, 1)}
        return {name: size for name, size in sizes.items() if size}


def uses_gpus(cluster: Cluster) -> bool:
    return cluster.device == "cuda" or (cluster.device == "auto" and _total("GPU") > 0)


def pool_size(wanted: int | None, tasks: int, gpu: bool, memory: int) -> int:
    """By default, as many actors as there is work and room for."""
    fit = _room(Share(int(not gpu), int(gpu), memory))
    return max(min(wanted or fit, tasks), 1)


def share(actors: int, gpu: bool, memory: int = 0) -> Share:
    """An equal part of the cores for each of `actors`, such that all of them fit their nodes."""
    nodes = [node for node in _nodes() if node.get("GPU" if gpu else "CPU")]
    memory = min(memory, max((int(node.get("memory", 0)) for node in nodes), default=memory))
    cpus = 1 if gpu else max((int(node["CPU"]) for node in nodes), default=1)
    while nodes and cpus and _room(Share(cpus, int(gpu), memory)) < actors:
        cpus -= 1
    return Share(cpus, int(gpu), memory)


@contextmanager
def actors(
    kind: Any, count: int, each: Share, wait_seconds: float, *args: Any, least: int | None = None
) -> Iterator[list[Any]]:
    """`count` actors in one placement group, or as few as `least`. Leaving frees their devices."""
    group, count, each = _reserve(count, least or count, each, wait_seconds)
    handles: list[Any] = []
    try:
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


def _reserve(count: int, least: int, each: Share, wait_seconds: float) -> tuple[Any, int, Share]:
    """Where other jobs hold part of the cluster, settle for fewer actors, then for fewer cores."""
    while count > least or each.cpus > 1:
        if group := _group(count, each, min(wait_seconds, _PATIENCE_SECONDS)):
            return group, count, each
        if count > least:
            count = max(count // 2, least)
        else:
            each = replace(each, cpus=each.cpus // 2)
    if group := _group(count, each, min(wait_seconds, _PATIENCE_SECONDS)):
        return group, count, each
    wanted = (
        f"{count} actors of {each.gpus} GPU, {each.cpus} CPU and {each.memory / 2**30:.1f} GiB each"
    )
    log.info("Waiting for room for %s.", wanted)
    if group := _group(count, each, wait_seconds):
        return group, count, each
    free = ray.available_resources()
    raise SmoothError(
        f"The cluster found no room within {wait_seconds:g} s for {wanted}. Free: "
        f"{free.get('GPU', 0):g} GPU, {free.get('CPU', 0):g} CPU and "
        f"{free.get('memory', 0) / 2**30:.1f} GiB. Add nodes, ask for fewer ranks, "
        "replicas or actors, or raise cluster.wait_seconds."
    )


def _group(count: int, each: Share, seconds: float) -> Any:
    """A placement group that is ready, or None."""
    group, ready = placement_group([each.bundle] * count), False
    try:
        ready = group.wait(seconds)
    finally:
        if not ready:
            remove_placement_group(group)
    return group if ready else None


def _room(each: Share) -> int:
    """How many such actors the nodes can hold."""
    return sum(
        min(int(node.get(name, 0) // size) for name, size in each.bundle.items())
        for node in _nodes()
    )


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _total(resource: str) -> float:
    return sum(node.get(resource, 0) for node in _nodes())
