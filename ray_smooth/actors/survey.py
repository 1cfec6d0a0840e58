"""Finds the devices that a run would get. It starts no Ray."""

import math
import os
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_smooth.actors.cluster import address_of, connect
from ray_smooth.actors.waiting import ActorLost, results
from ray_smooth.errors import SmoothError
from ray_smooth.settings.schema import Cluster
from ray_smooth.utils.gpus import Gpu, local_gpus
from ray_smooth.utils.notes import note

_SECONDS = 120


def find_gpus(cluster: Cluster) -> list[Gpu]:
    if cluster.device == "cpu":
        return []
    if not ray.is_initialized() and address_of(cluster) == "local":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return local_gpus()[: None if visible is None else len(visible.replace(",", " ").split())]
    try:
        with connect(cluster):
            nodes = [n for n in ray.nodes() if n["Alive"] and n["Resources"].get("GPU")]
            found = results([_on(node["NodeID"]).remote() for node in nodes], _SECONDS)
    except (ActorLost, SmoothError) as error:  # the plan is of use without them
        note(f"The cluster did not say which GPUs it has: {error}")
        return []
    counts = (int(node["Resources"]["GPU"]) for node in nodes)
    return [gpu for gpus, count in zip(found, counts, strict=True) for gpu in gpus[:count]]


def device_memory(cluster: Cluster, gpu: bool) -> float:
    """What the smallest GPU has, or else the smallest node. Ray must be connected."""
    if gpu:
        return min((one.memory for one in find_gpus(cluster)), default=math.inf)
    nodes = [n["Resources"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
    sizes = (node.get("memory", 0) + node.get("object_store_memory", 0) for node in nodes)
    return min(sizes, default=math.inf)


def _on(node: str) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0)(local_gpus).options(
        name="list GPUs", scheduling_strategy=strategy
    )
