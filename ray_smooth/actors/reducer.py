"""The reducer actor. It gets one message from each rank for each chunk."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray

from ray_smooth.plan.site import Tap
from ray_smooth.stats.merge import Partial, Totals
from ray_smooth.stats.store import save_stats


@ray.remote(num_cpus=0)
class Reducer:
    def __init__(self, taps: Sequence[Tap], ranks: int, momentum: float) -> None:
        self._totals = Totals(taps, ranks, momentum)
        self._messages = 0

    def add(self, chunk: int, rank: int, partial: Partial) -> None:
        self._messages += 1
        self._totals.add(chunk, rank, partial)

    def save(self, folder: Path, manifest: dict[str, Any]) -> None:
        if self._totals.chunks != manifest["chunks"]:
            raise RuntimeError(f"Merged {self._totals.chunks} of {manifest['chunks']} chunks.")
        save_stats(folder, self._totals.result(), manifest | {"messages": self._messages})
