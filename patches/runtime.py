"""Wrappers around a running vLLM engine."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import Any

from torch import Tensor, nn

from ray_smooth.checkpoint.channels import as_matrix
from ray_smooth.errors import SmoothError
from ray_smooth.plan.site import Address
from ray_smooth.utils.grouping import lists_by_key
from ray_smooth.utils.patching import replaced, watched

# A class need not list what it fuses, unless it takes quantized weights or adapters.
_USUALLY_FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
}


def prepare(rendezvous: str | None) -> None:
    """Patch vLLM before an engine starts. Ranks on one machine may meet in a `rendezvous` file."""
    from vllm.platforms import current_platform
    from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

    if rendezvous:
        # torch's TCP store would listen on every interface, and ask DNS for loopback's name.
        executor: Any = ExecutorWithExternalLauncher
        original = executor._distributed_args
        executor._distributed_args = lambda self: (f"file://{rendezvous}", *original(self)[1:])

    if current_platform.is_cpu():
        from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

        # CPU ranks meet in a shared-memory file with a fixed name, so two engines on one host
        # would collide. Saying that the names differ makes them use gloo.
        communicator: Any = CpuCommunicator
        communicator._all_group_ranks_share_shm_group_name = lambda self: False

        from vllm.model_executor.kernels import linear

        # vLLM can emulate NVFP4 in plain torch, but lists that kernel only for GPUs.
        kernels = linear._POSSIBLE_NVFP4_KERNELS
        kernels.setdefault(linear.PlatformEnum.CPU, [linear.EmulationNvFp4LinearKernel])


@cache
def split_gathered_heads() -> None:
    """Have attention take its rank's heads where it is given all of them, and gather its output.

    The Transformers back end gives each rank all of Phi-3's q, k and v, while it builds the
    attention for one rank's heads. Unpatched, that fails on more than one rank.
    """
    from vllm.distributed import get_tp_group
    from vllm.model_executor.layers.attention import Attention

    original = Attention.forward

    @wraps(original)
    def forward(self: Any, query: Tensor, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        group, width = get_tp_group(), self.num_heads * self.head_size
        if group.world_size == 1 or query.shape[1:].numel() != group.world_size * width:
            return original(self, query, key, value, *args, **kwargs)

        def own(x_TC: Tensor, size: int) -> Tensor:
            parts = x_TC.split(size, 1)  # fewer than the ranks where those repeat a KV head
            return parts[group.rank_in_group * len(parts) // group.world_size].contiguous()

        key_size, value_size = (self.num_kv_heads * n for n in (self.head_size, self.head_size_v))
        parts = own(query, width), own(key, key_size), own(value, value_size)
        return group.all_gather(original(self, *parts, *args, **kwargs), -1)

    Attention.forward = forward


def before_forward(
    model: nn.Module, announce: Callable[[Tensor | None, Tensor], None]
) -> AbstractContextManager[None]:
    """Report each step's token ids and positions. A model that takes pictures may get no ids."""

    def look(*, positions: Tensor, input_ids: Tensor | None = None, **_: Any) -> None:
        # Multimodal RoPE has three rows of positions, which are equal for text.
        announce(input_ids, positions if positions.dim() == 1 else positions[0])

    return replaced(model, "forward", watched(model.forward, look))


def attention_input(
    attention: nn.Module, address: Address, feed: Callable[[Tensor], None]
) -> AbstractContextManager[None]:
    """Report q, k or v. A hook will not do: the Transformers back end calls `forward` itself."""
    position, head = "qkv".index(address.point), address.unzipped

    def look(*args: Tensor, **_: Any) -> None:
        x = args[position]
        feed(x.reshape(len(x), -1, 2, head // 2).mT if head else x)

    return replaced(attention, "forward", watched(attention.forward, look))


def linear_output(
    linear: nn.Module, address: Address, norm: nn.Module | None, feed: Callable[[Tensor], None]
) -> AbstractContextManager[object]:
    """Report a span of a linear layer's output, after a `norm` that vLLM may fuse into a kernel."""

    def look(_: nn.Module, args: Any, output: Any) -> None:
        x_TC = output[0] if isinstance(output, tuple) else output  # beside a bias
        if address.span:
            x_TC = as_matrix(x_TC, -1, address.span)
        feed(norm(x_TC.contiguous()) if norm else x_TC)

    return linear.register_forward_hook(look)


def fused_modules(model: nn.Module) -> dict[str, list[str]]:
    """For a linear layer's name, those of the matrices that this model may have fused it into."""
    mappings = (getattr(module, "packed_modules_mapping", None) for module in model.modules())
    pairs = (pair for one in (*filter(None, mappings), _USUALLY_FUSED) for pair in one.items())
    return lists_by_key((member, fused) for fused, members in pairs for member in members)


def refuse_fused_attention(model: nn.Module) -> None:
    if any(getattr(module, "hpc_rope_norm", None) is not None for module in model.modules()):
        raise SmoothError(
            "vLLM's HPC_ATTN back end hides q and k inside its kernel. Choose another attention "
            "back end in engine.vllm_args."
        )


def stop_after(model: nn.Module, layers: int) -> None:
    """Skip the later layers, in the models that run a range of them."""
    module: Any
    for module in model.modules():
        if isinstance(vars(module).get("end_layer"), int):
            module.end_layer = min(module.end_layer, layers)
