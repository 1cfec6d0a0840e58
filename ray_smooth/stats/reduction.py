"""The reducer's work: merges the collectors' messages into the statistics."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ray_smooth.plan.site import Tap
from ray_smooth.stats.merge import ChunkStats, Totals
from ray_smooth.stats.store import load_totals, save_stats, save_totals

_SAVING_SHARE = 0.1  # of its time, at most


class Reduction:
    """Gets one message from each rank for each chunk, and saves its totals now and then."""

    def __init__(
        self, taps: Sequence[Tap], ranks: int, momentum: float, saved: Path | None
    ) -> None:
        self._totals, self._saved = Totals(taps, ranks, momentum), saved
        self._messages, self._next_save = 0, 0.0

    def resume(self) -> int:
        """Load the totals that an earlier reducer saved, and return their number of chunks."""
        if self._saved:
            load_totals(self._saved, self._totals)
        return self._totals.chunks

    def add(self, chunk: int, rank: int, partial: ChunkStats) -> None:
        self._messages += 1
        before = self._totals.chunks
        self._totals.add(chunk, rank, partial)
        start = time.monotonic()
        if self._saved and self._totals.chunks > before and start >= self._next_save:
            save_totals(self._saved, self._totals)
            self._next_save = start + (time.monotonic() - start) / _SAVING_SHARE

    def save(self, folder: Path, manifest: dict[str, Any]) -> int:
        """Write the statistics, and return the number of messages that came."""
        if self._totals.chunks != manifest["chunks"]:
            raise RuntimeError(f"Merged {self._totals.chunks} of {manifest['chunks']} chunks.")
        save_stats(folder, self._totals.result(), manifest)
        return self._messages
