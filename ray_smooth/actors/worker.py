"""The worker actor. One pool searches, converts, verifies and evaluates, and imports torch once."""

import gc
from collections.abc import Callable
from typing import Any

import ray

from ray_smooth.actors.pulse import Pulse
from ray_smooth.utils.process import (
    ONE_HEAP,
    gc_paused,
    keep_freed_memory,
    return_freed_memory,
    use_huge_pages,
)
from ray_smooth.utils.pulse import report_to


@ray.remote(runtime_env={"env_vars": ONE_HEAP})
class Worker:
    def __init__(self, label: str, threads: int, device: str, pulse: Pulse) -> None:
        report_to(pulse.beat)
        use_huge_pages()
        keep_freed_memory()
        with gc_paused():
            import torch

        torch.set_num_threads(threads)
        self._label, self._device = label, torch.device(device)

    def __repr__(self) -> str:
        return self._label

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return_freed_memory()
        return function(*args, self._device)

    def keep(self, kind: Callable[[Any], Any] | None) -> None:
        """Make the object that the steps work on, or drop it."""
        self._kept = kind(self._device) if kind else None
        if not kind and self._device.type != "cpu":
            gc.collect()  # its models refer to themselves

    @ray.method(num_returns=2)
    def step(self, method: Callable[..., Any], *args: Any) -> tuple[Any, None]:
        """The second result lets the driver wait without fetching the first."""
        return method(self._kept, *args), None
