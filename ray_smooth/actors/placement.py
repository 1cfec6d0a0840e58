"""Sizes groups of actors to the cluster, and reserves room for them."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from ray_smooth.errors import SmoothError
from ray_smooth.settings.schema import Cluster

log = logging.getLogger(__name__)

_PATIENCE_SECONDS, _POLL_SECONDS = 5.0, 0.5


class NoRoom(SmoothError):
    """A group of actors could not be placed. The stage goes on if another group was."""


@dataclass(frozen=True)
class Resources:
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
    has_some = any(node.get("GPU") for node in _nodes())
    return cluster.device == "cuda" or (cluster.device == "auto" and has_some)


def pool_size(wanted: int | None, tasks: int, gpu: bool, memory: int) -> int:
    """The number of workers: by default, as many as there is work and room for."""
    fit = sum(_room(Resources(int(not gpu), int(gpu), memory)))
    return max(min(wanted or fit, tasks), 1)


def replicas_that_fit(ranks: int, gpu: bool) -> int:
    """How many replicas the cluster can hold, each within one node if a node can hold one.

    On CPUs, a replica takes all of a node's cores.
    """
    if not gpu:
        return max(sum(bool(node.get("CPU")) for node in _nodes()), 1)
    room = _room(Resources(0, 1, 0))
    return max(sum(gpus // ranks for gpus in room) or sum(room) // ranks, 1)


def share(actors: int, gpu: bool, memory: int = 0) -> Resources:
    """An equal part of the cores for each of `actors`, such that all of them fit their nodes."""
    nodes = [node for node in _nodes() if node.get("GPU" if gpu else "CPU")]
    memory = min(memory, max((int(node.get("memory", 0)) for node in nodes), default=memory))
    cpus = 1 if gpu else max((int(node["CPU"]) for node in nodes), default=1)
    while nodes and cpus and sum(_room(Resources(cpus, int(gpu), memory))) < actors:
        cpus -= 1
    return Resources(cpus, int(gpu), memory)


def reserve(
    label: str, count: int, each: Resources, seconds: float, check: Callable[[], None]
) -> tuple[Any, Resources]:
    """Reserve a placement group. If other jobs hold cores, settle for fewer of them."""
    patience = min(seconds, _PATIENCE_SECONDS)
    while not (group := _group(count, each, patience, check)) and each.cpus > 1:
        each = replace(each, cpus=each.cpus // 2)
    if not group:
        log.info("Waiting for room for %s. %s", label, _shortfall(count, each))
        group = _group(count, each, seconds, check)
    if not group:
        raise NoRoom(
            f"The cluster found no room within {seconds:g} s for {label}. "
            f"{_shortfall(count, each)} Add nodes, ask for fewer ranks, or raise "
            "cluster.wait_seconds."
        )
    return group, each


def _shortfall(count: int, each: Resources) -> str:
    free, total, parts = ray.available_resources(), ray.cluster_resources(), []
    for name, size in each.bundle.items():
        if (missing := count * size - free.get(name, 0)) > 0:
            unit, noun = (2**30, "GiB of memory") if name == "memory" else (1, name)
            parts.append(
                f"{missing / unit:.3g} {noun} (it needs {count * size / unit:.3g}, and "
                f"{free.get(name, 0) / unit:.3g} of {total.get(name, 0) / unit:.3g} are free)"
            )
    return f"Missing: {', '.join(parts) or f'a node that has {each.bundle} free at once'}."


def _group(count: int, each: Resources, seconds: float, check: Callable[[], None]) -> Any:
    strategy = "STRICT_PACK" if each.gpus and max(_room(each), default=0) >= count else "PACK"
    group, ready = placement_group([each.bundle] * count, strategy), False
    deadline = time.monotonic() + seconds
    try:
        while not (ready := group.wait(_POLL_SECONDS)) and time.monotonic() < deadline:
            check()
    finally:
        if not ready:
            remove_placement_group(group)
    return group if ready else None


def _room(each: Resources) -> list[int]:
    """How many such actors each node can hold."""
    return [
        min(int(node.get(name, 0) // size) for name, size in each.bundle.items())
        for node in _nodes()
    ]


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
