"""The collector actor: one rank of one engine. It imports torch only once it knows its device."""

import ipaddress
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray

from ray_smooth.actors.pulse import Pulse
from ray_smooth.actors.waiting import ActorLost, ReducerLost, results
from ray_smooth.errors import SmoothError
from ray_smooth.patches.variables import environment
from ray_smooth.utils.process import gc_paused, keep_freed_memory
from ray_smooth.utils.pulse import report_to

if TYPE_CHECKING:
    from ray_smooth.corpus.chunks import Chunk
    from ray_smooth.engines.base import EngineSpec


@dataclass(frozen=True)
class RankInfo:
    """Where a collector runs."""

    node: str
    gpu: str  # empty on a CPU
    address: str
    free_port: int


def rank_environments(infos: Sequence[RankInfo]) -> list[dict[str, str]]:
    """The variables that give each collector its rank and its device.

    Ranks follow the nodes, so that neighbours share the fast links.
    """
    order = sorted(range(len(infos)), key=lambda i: (infos[i].node, infos[i].gpu.zfill(4)))
    master = infos[order[0]]
    environments = []
    for index, info in enumerate(infos):
        local = [other for other in order if infos[other].node == info.node]
        variables = {
            "RANK": str(order.index(index)),
            "LOCAL_RANK": str(local.index(index)),
            "WORLD_SIZE": str(len(infos)),
            "MASTER_ADDR": master.address,
            "MASTER_PORT": str(master.free_port),
        }
        gpus = filter(None, (infos[other].gpu for other in local))
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        environments.append(variables)
    return environments


@ray.remote
class Collector:
    def __init__(self, label: str, threads: int, device: str, pulse: Pulse) -> None:
        report_to(pulse.beat)
        self._label, self._threads, self._device = label, threads, device

    def __repr__(self) -> str:
        return f"collector of {self._label}"

    def info(self) -> RankInfo:
        address = ray.util.get_node_ip_address()
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
            port = probe.getsockname()[1]
        gpu = "".join(map(str, ray.get_gpu_ids()))
        return RankInfo(ray.get_runtime_context().get_node_id(), gpu, address, port)

    def take_rank(self, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)

    def start(self, held: list[Any], folder: Path, rendezvous: str) -> None:
        """Start this rank of the engine. `held` has a reference to its class and spec.

        `rendezvous` is a file on the driver's machine, for a cluster that is only that machine.
        """
        with gc_paused():
            from ray_smooth.engines.rank import import_engine

            kind, spec = ray.get(held[0])
        address = ray.util.get_node_ip_address()
        if not folder.parent.is_dir():  # this node may have joined since the preflight
            raise SmoothError(f"Preflight failed: the node at {address} lacks {folder.parent}.")
        os.environ.update(engine_environment(spec, address, self._label.replace(" ", "-")))
        with gc_paused():
            import_engine(spec.name)
        self._number = int(os.environ["RANK"])
        meeting = rendezvous if ipaddress.ip_address(address).is_loopback else None
        self._rank = kind(spec, self._number, self._device, self._threads, folder, meeting)
        keep_freed_memory()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self._rank, *args)

    def collect(
        self, reducer: Any, timeout: float, function: Callable[..., Any], chunk: "Chunk", *args: Any
    ) -> None:
        """Run one task on this rank, and send its result to the reducer."""
        message = function(self._rank, chunk, *args)
        add = reducer.add.options(name=f"merge chunk {chunk.number}")
        try:
            results([add.remote(chunk.number, self._number, message)], timeout)
        except ActorLost as cause:
            raise ReducerLost(str(cause)) from None


def engine_environment(spec: "EngineSpec", address: str, engine: str) -> dict[str, str]:
    # Without a host address, vLLM finds one by opening a socket towards a public server.
    defaults = {
        "VLLM_HOST_IP": address,
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # it may hang across nodes
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",  # its order of reduction varies
        "TRITON_F32_DEFAULT": "ieee",  # and not TF32
    }
    # Gloo would bind to what the host's name resolves to, which is often 127.0.1.1.
    if interface := _interface_of(address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    if ipaddress.ip_address(address).is_loopback:
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    # DeepGEMM would round an FP8 source again. An export is checked as a server would run it.
    as_stored = {} if spec.export else {"VLLM_USE_DEEP_GEMM_E8M0": "0"}
    cache = os.environ.get("VLLM_CACHE_ROOT", Path.home() / ".cache" / "vllm")
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "VLLM_CACHE_ROOT": f"{cache}/{engine}",  # engines would race in one
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",  # hooks in a second stream would race
        "TORCHDYNAMO_DISABLE": "1",  # compiling costs more than one pass gains
        "VLLM_RESIDUAL_SP_MIN_TOKENS": "0",  # each rank must see every token
        **as_stored,
        **environment(bool(spec.gate_up_rows), spec.expert_rows),
    }


def _interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(a.address == address for a in own)), None)
