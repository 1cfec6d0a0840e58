"""Checks addresses that were derived in vLLM, by what transformers sees in a little text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from ray_smooth.corpus.chunks import Chunk
from ray_smooth.errors import SmoothError
from ray_smooth.plan.site import Tap
from ray_smooth.stats import merge

# Of a channel's size, on average. Another activation of the same width differs by 0.2 or more.
_LIMITS = {"float32": 0.01, "bfloat16": 0.1, "float16": 0.1}


@dataclass(frozen=True)
class Reference:
    """What transformers saw in a chunk."""

    chunk: Chunk
    norms: Mapping[str, np.ndarray]  # by tap: each channel's 2-norm over the tokens

    def check(
        self, found: merge.ChunkStats, taps: Sequence[Tap], rank: int, ranks: int, dtype: str
    ) -> None:
        """Raise unless a rank's statistics for the chunk are its part of these."""
        errors: dict[str, list[float]] = {}
        for tap, ours in channel_norms(found, taps, ranks):
            theirs = self.norms[tap.name].reshape(-1, len(ours))[rank // tap.replication(ranks)]
            error = np.mean(np.abs(ours - theirs) / (np.maximum(ours, theirs) + 1e-30))
            if tap.expert is None:
                errors[tap.name] = [float(error)]
            elif theirs.any():  # rounding sends a few tokens to other experts, so take their median
                errors.setdefault(f"the experts of {tap.layer.name}", []).append(float(error))
        for name, some in errors.items():
            if not median(some) <= _LIMITS[dtype]:
                raise SmoothError(
                    f"vLLM and transformers see other activations at {name}: its channels differ "
                    f"by {median(some):.0%}, and the limit is {_LIMITS[dtype]:.0%}. Use "
                    "engine=transformers, or give vLLM's names in an architecture file."
                )


def channel_norms(
    stats: merge.ChunkStats, taps: Sequence[Tap], ranks: int
) -> Iterator[tuple[Tap, np.ndarray]]:
    """Each tap, in the model's order, with the 2-norms of one rank's channels."""
    norms: dict[str, np.ndarray] = {}
    for group, members in merge.group_taps(taps, ranks).items():
        squares = stats.vectors[group][merge.FIRST_SQUARES :].sum(0)
        norms |= dict(zip((tap.name for tap in members), np.sqrt(squares), strict=True))
    return ((tap, norms[tap.name]) for tap in taps)
