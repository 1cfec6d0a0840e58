"""One calibration, as its collectors and their reducer get it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_smooth.corpus.chunks import Chunk, Corpus
from ray_smooth.engines.base import EngineSpec
from ray_smooth.settings.schema import Settings
from ray_smooth.stats.recorder import FIRST_ROWS, Sampling


@dataclass(frozen=True)
class Calibration:
    """Each `Rank` of an engine runs every chunk, and sends its result to a `Reduction`."""

    engine: EngineSpec
    corpus: Corpus
    settings: Settings
    journal: Path
    manifest: dict[str, Any]

    @property
    def folder(self) -> Path:
        """Where the statistics and the sampled rows go."""
        return self.journal / "stats"

    @property
    def totals(self) -> Path:
        """Where the reducer saves what it has merged so far."""
        return self.journal / "totals.npz"

    @property
    def reduction_arguments(self) -> tuple[Any, ...]:
        momentum = self.settings.calibrate.ema_momentum
        return self.engine.taps, self.engine.ranks, momentum, self.totals


def sampling(settings: Settings, corpus: Corpus, chunk: Chunk) -> Sampling:
    """What to keep from a chunk. The sampled chunks share the rows equally."""
    options, sampled = settings.calibrate, corpus.row_chunks

    def share(rows: int) -> int:
        return math.ceil(rows / len(sampled)) if chunk.number in sampled else 0

    return Sampling(
        first_rows=share(FIRST_ROWS),
        later_rows=share(options.sampled_rows),
        seed=settings.seed,
        fraction=options.fraction,
        stride=options.percentile_stride,
        expert_rows=share(options.expert_rows),
    )
