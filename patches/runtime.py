"""Wrappers around a running vLLM engine."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn


def prepare(rendezvous: str | None) -> None:
    """Call before an engine starts. Ranks on one machine may meet in the file `rendezvous`."""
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


def before_forward(
    model: nn.Module, announce: Callable[[Tensor, Tensor], None]
) -> AbstractContextManager[None]:
    """Report each step's token ids and positions."""

    def look(*, input_ids: Tensor, positions: Tensor, **_: Any) -> None:
        # Multimodal RoPE has three rows of positions, which are equal for text.
        announce(input_ids, positions if positions.dim() == 1 else positions[0])

    return _watch(model, "forward", look)


def attention_input(
    attention: nn.Module, which: str, feed: Callable[[Tensor], None]
) -> AbstractContextManager[None]:
    """Report q, k or v. A hook will not do: the Transformers back end calls `forward` itself."""
    position = "qkv".index(which)
    return _watch(attention, "forward", lambda *args, **_: feed(args[position]))


@contextmanager
def _watch(owner: Any, method: str, look: Callable[..., None]) -> Iterator[None]:
    original = getattr(owner, method)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        look(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, method, wrapper)
    try:
        yield
    finally:
        setattr(owner, method, original)
