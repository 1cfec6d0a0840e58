"""Merges the ranks' vectors into running totals. It needs no torch, so the reducer starts fast."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ray_smooth.plan.site import Tap
from ray_smooth.stats.table import Stats, TapStats

# The vectors that a rank keeps for each tap. A sequence's first token is kept apart.
VECTORS = FIRST_MAX, LATER_MAX, FIRST_SQUARES, LATER_SQUARES, CLIPPED = range(5)

Group = tuple[int, int]  # a rank's width, and how many ranks hold the same channels


@dataclass(frozen=True)
class Partial:
    """One rank's message for one chunk: an array for each group, whatever the number of taps."""

    vectors: dict[Group, np.ndarray]  # vector, tap, channel
    counts: dict[Group, np.ndarray]  # tap, (tokens, sequences)


def group_taps(taps: Sequence[Tap], ranks: int) -> dict[Group, list[Tap]]:
    groups: dict[Group, list[Tap]] = {}
    for tap in taps:
        replication = tap.replication(ranks)
        groups.setdefault((tap.width * replication // ranks, replication), []).append(tap)
    return groups


class Totals:
    """Counts each chunk once and in number order, in whatever order the messages come."""

    def __init__(self, taps: Sequence[Tap], ranks: int, momentum: float) -> None:
        self.chunks = 0
        self._taps, self._ranks, self._momentum = taps, ranks, momentum
        self._groups = group_taps(taps, ranks)
        self._waiting: dict[int, dict[int, Partial]] = {}
        self._vectors, self._ema, self._counts = {}, {}, {}
        for group, members in self._groups.items():
            self._vectors[group] = np.zeros(
                (len(VECTORS), len(members), group[0] * ranks // group[1])
            )
            self._ema[group] = np.zeros(self._vectors[group].shape[1:])
            self._counts[group] = np.zeros((len(members), 2), np.int64)

    def add(self, chunk: int, rank: int, partial: Partial) -> None:
        if chunk >= self.chunks:
            self._waiting.setdefault(chunk, {}).setdefault(rank, partial)
        while len(self._waiting.get(self.chunks, ())) == self._ranks:
            self._merge(self._waiting.pop(self.chunks))
            self.chunks += 1

    def _merge(self, partials: dict[int, Partial]) -> None:
        for group, total in self._vectors.items():
            distinct = range(0, self._ranks, group[1])
            chunk = np.concatenate([partials[rank].vectors[group] for rank in distinct], -1)
            for row in (FIRST_MAX, LATER_MAX, CLIPPED):
                np.maximum(total[row], chunk[row], out=total[row])
            for row in (FIRST_SQUARES, LATER_SQUARES):
                total[row] += chunk[row]
            keep = self._momentum if self.chunks else 0.0
            self._ema[group] = keep * self._ema[group] + (1 - keep) * chunk[CLIPPED]
            self._counts[group] += partials[0].counts[group]

    def result(self) -> Stats:
        taps = {}
        for group, members in self._groups.items():
            for index, tap in enumerate(members):
                total = self._vectors[group][:, index]
                tokens, sequences = self._counts[group][index].tolist()
                vectors = {
                    "absmax": np.maximum(total[FIRST_MAX], total[LATER_MAX]),
                    "clipped": total[CLIPPED],
                    "ema": self._ema[group][index],
                    "mean_square": (total[FIRST_SQUARES] + total[LATER_SQUARES]) / max(tokens, 1),
                    "later_absmax": total[LATER_MAX],
                    "later_mean_square": total[LATER_SQUARES] / max(tokens - sequences, 1),
                }
                singles = {name: vector.astype(np.float32) for name, vector in vectors.items()}
                taps[tap.name] = TapStats(tokens=tokens, sequences=sequences, **singles)
        return Stats({tap.name: taps[tap.name] for tap in self._taps})
