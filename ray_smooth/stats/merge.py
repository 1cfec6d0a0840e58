"""Merges the ranks' vectors into running totals. It needs no torch, so the reducer starts fast."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ray_smooth.plan.site import Tap
from ray_smooth.stats.table import Stats, TapStats

# The vectors that a rank keeps for each tap. A sequence's first token is kept apart.
VECTORS = FIRST_MAX, LATER_MAX, CLIPPED, FIRST_SQUARES, LATER_SQUARES = range(5)

Group = tuple[int, int]  # a rank's width, and how many ranks hold the same channels

_BLOCK = 1 << 15  # values at a time, so that each comes from memory once


@dataclass(frozen=True)
class ChunkStats:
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
        self._waiting: dict[int, dict[int, ChunkStats]] = {}
        self._groups = {
            group: _GroupTotals(members, ranks // group[1], group[0])
            for group, members in group_taps(taps, ranks).items()
        }

    def add(self, chunk: int, rank: int, partial: ChunkStats) -> None:
        if chunk >= self.chunks:
            self._waiting.setdefault(chunk, {}).setdefault(rank, partial)
        while len(self._waiting.get(self.chunks, ())) == self._ranks:
            partials = self._waiting.pop(self.chunks)
            for group, totals in self._groups.items():
                shards = [partials[r].vectors[group] for r in range(0, self._ranks, group[1])]
                totals.merge(shards, partials[0].counts[group], self._momentum)
            self.chunks += 1

    def result(self) -> Stats:
        taps = {name: s for totals in self._groups.values() for name, s in totals.result().items()}
        return Stats({tap.name: taps[tap.name] for tap in self._taps})

    def state(self) -> dict[str, np.ndarray]:
        """The merged chunks, as arrays that `restore` takes."""
        arrays = {"chunks": np.array([self.chunks])}
        for group, totals in self._groups.items():
            arrays |= {f"{group}/{name}": array for name, array in totals.arrays.items()}
        return arrays

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        for name, array in self.state().items():
            array[...] = saved[name]
        self.chunks = int(saved["chunks"][0])


class _GroupTotals:
    """The totals of one group of taps. Shards are joined at the end, which spares a copy."""

    def __init__(self, taps: Sequence[Tap], shards: int, width: int) -> None:
        self._taps = taps
        self.arrays: dict[str, np.ndarray] = {
            "tops": np.zeros((shards, 3, len(taps), width), np.float32),
            "squares": np.zeros((shards, 2, len(taps), width)),
            "ema": np.zeros((shards, len(taps), width), np.float32),
            "counts": np.zeros((len(taps), 2), np.int64),
        }

    def merge(self, shards: Sequence[np.ndarray], counts: np.ndarray, momentum: float) -> None:
        tops, squares, ema, totals = self.arrays.values()
        # An expert's average starts at its first token, and skips the chunks that missed it.
        keep = np.where(counts[:, :1] == 0, 1.0, np.where(totals[:, :1] == 0, 0.0, momentum))
        old, new = keep.astype(np.float32), (1 - keep).astype(np.float32)
        taps_at_once = max(_BLOCK // ema.shape[-1], 1)
        for shard, vectors in enumerate(shards):
            for start in range(0, len(self._taps), taps_at_once):
                some = slice(start, start + taps_at_once)
                top, average = tops[shard, :, some], ema[shard, some]
                np.maximum(top, vectors[:FIRST_SQUARES, some], out=top)
                squares[shard, :, some] += vectors[FIRST_SQUARES:, some]
                average *= old[some]
                average += new[some] * vectors[CLIPPED, some]
        totals += counts

    def result(self) -> dict[str, TapStats]:
        tops, squares, ema = (
            np.concatenate(self.arrays[name], -1) for name in ("tops", "squares", "ema")
        )
        counts = self.arrays["counts"]
        tokens, later = counts[:, :1], counts[:, :1] - counts[:, 1:]
        vectors = {
            "absmax": np.maximum(tops[FIRST_MAX], tops[LATER_MAX]),
            "clipped": tops[CLIPPED],
            "ema": ema,
            "mean_square": (squares.sum(0) / np.maximum(tokens, 1)).astype(np.float32),
            "later_absmax": tops[LATER_MAX],
            "later_mean_square": (squares[1] / np.maximum(later, 1)).astype(np.float32),
        }
        return {
            tap.name: TapStats(
                tokens=int(counts[index, 0]),
                sequences=int(counts[index, 1]),
                **{name: rows[index] for name, rows in vectors.items()},
            )
            for index, tap in enumerate(self._taps)
        }
