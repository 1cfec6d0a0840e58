"""The worker actor. One pool searches, converts, verifies and evaluates, and imports torch once."""

from collections.abc import Callable
from typing import Any

import ray

from ray_smooth.utils.process import (
    ONE_HEAP,
    gc_paused,
    keep_freed_memory,
    return_freed_memory,
    use_huge_pages,
)


@ray.remote(runtime_env={"env_vars": ONE_HEAP})
class Worker:
    def __init__(self, label: str, threads: int, device: str) -> None:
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
