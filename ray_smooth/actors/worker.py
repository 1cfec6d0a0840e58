"""The worker actor. One pool searches, converts, verifies and evaluates, and imports torch once."""

from collections.abc import Callable
from typing import Any

import ray

from ray_smooth.utils.process import (
    gc_paused,
    keep_freed_memory,
    return_freed_memory,
    use_huge_pages,
)


@ray.remote
class Worker:
    def __init__(self, label: str, threads: int, device: str) -> None:
        use_huge_pages()
        keep_freed_memory()
        with gc_paused():
            import torch

        torch.set_num_threads(threads)
        self._label, self._device = label, torch.device(device)
        self._held: tuple[Any, Any] = (None, None)

    def __repr__(self) -> str:
        return self._label

    def call(self, stage: list[Any], function: Callable[..., Any], *args: Any) -> Any:
        """Run one task. `stage` holds a reference to the stage's worker object, fetched once."""
        if self._held[0] != stage[0]:
            self._held = (None, None)  # frees the last one first
            return_freed_memory()
            with gc_paused():
                self._held = stage[0], ray.get(stage[0])
        return function(self._held[1], *args, self._device)
