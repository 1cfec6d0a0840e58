"""The collector actor: one rank of one engine."""

import ipaddress
import os
import socket
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import torch

from ray_smooth.corpus.chunks import Chunk
from ray_smooth.engines.base import Engine, EngineSpec
from ray_smooth.errors import SmoothError
from ray_smooth.patches.variables import environment
from ray_smooth.stats.recorder import Recorder, Sampling
from ray_smooth.stats.rows import save_rows


@dataclass(frozen=True)
class Seat:
    """Where a collector runs."""

    node: str
    gpu: str  # empty on a CPU
    address: str
    free_port: int


def rank_environments(seats: Sequence[Seat]) -> list[dict[str, str]]:
    """Each seat's variables. Ranks follow the nodes, so that neighbours share the fast links."""
    order = sorted(range(len(seats)), key=lambda i: (seats[i].node, seats[i].gpu.zfill(4)))
    master = seats[order[0]]
    environments = []
    for index, seat in enumerate(seats):
        local = [other for other in order if seats[other].node == seat.node]
        variables = {
            "RANK": str(order.index(index)),
            "LOCAL_RANK": str(local.index(index)),
            "WORLD_SIZE": str(len(seats)),
            "MASTER_ADDR": master.address,
            "MASTER_PORT": str(master.free_port),
        }
        gpus = filter(None, (seats[other].gpu for other in local))
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        environments.append(variables)
    return environments


@ray.remote
class Collector:
    def __init__(self, threads: int, spec: EngineSpec, reducer: Any, folder: Path) -> None:
        torch.set_num_threads(threads)
        self._spec, self._reducer, self._folder = spec, reducer, folder

    def seat(self) -> Seat:
        address = ray.util.get_node_ip_address()
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
            port = probe.getsockname()[1]
        gpu = "".join(map(str, ray.get_gpu_ids()))
        return Seat(ray.get_runtime_context().get_node_id(), gpu, address, port)

    def start(self, variables: Mapping[str, str], rendezvous: str) -> None:
        """`rendezvous` is a file on the driver's machine, for a cluster that is only that."""
        self._rank = int(variables["RANK"])
        device = torch.device("cuda" if ray.get_gpu_ids() else "cpu")
        self._spec = self._spec.on(device)
        self._engine: Engine
        if self._spec.name == "transformers":
            from ray_smooth.engines.transformers_engine import TransformersEngine

            self._engine = TransformersEngine(self._spec, device)
            return
        address = ray.util.get_node_ip_address()
        switches = environment(bool(self._spec.experts), self._spec.expert_rows)
        alone = ipaddress.ip_address(address).is_loopback
        os.environ.update(_vllm_environment(address, alone) | dict(variables) | switches)
        try:
            from ray_smooth.engines.vllm_engine import VllmEngine

            self._engine = VllmEngine(self._spec, device, rendezvous if alone else None)
        except SmoothError:
            raise
        except Exception as error:
            origin = traceback.extract_tb(error.__traceback__)[-1]
            raise SmoothError(
                f"vLLM could not start on {device.type}: {type(error).__name__}: {error}\n"
                f"It was raised at {origin.filename}:{origin.lineno}: {origin.line}\n"
                "Mend that, or use engine=transformers."
            ) from error

    def collect(self, chunk: Chunk, sampling: Sampling) -> None:
        spec = self._spec
        recorder = Recorder(spec.taps, spec.ranks, self._engine.device, sampling, chunk.lengths)
        self._engine.run(chunk, recorder)
        partial, samples = recorder.finish()
        if samples:
            for tap in spec.taps:
                if self._rank % tap.replication(spec.ranks):
                    del samples[tap.name]
            save_rows(self._folder, chunk.number, self._rank, samples)
        ray.get(self._reducer.add.remote(chunk.number, self._rank, partial))


def _vllm_environment(address: str, alone: bool) -> dict[str, str]:
    # Without a host address, vLLM finds one by opening a socket towards a public server.
    defaults = {"VLLM_HOST_IP": address}
    if alone:
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "TORCHDYNAMO_DISABLE": "1",  # compiling costs more than one pass gains
    }
