"""Finds the GPUs that a run would get, for `stage=plan`. It starts no Ray."""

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


def _on(node: str) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0)(local_gpus).options(
        name="list GPUs", scheduling_strategy=strategy
    )
