"""Statistics in memory, as `load_stats` returns them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False, kw_only=True)
class TapStats:
    """One value per channel. `later_*` leave out each sequence's first token."""

    tokens: int
    sequences: int
    absmax: np.ndarray
    clipped: np.ndarray  # absmax after percentile clipping
    ema: np.ndarray  # of each chunk's clipped absmax
    mean_square: np.ndarray
    later_absmax: np.ndarray
    later_mean_square: np.ndarray


class Stats(Mapping[str, TapStats]):
    """Each tap's statistics by name. Printing it shows the worst outliers."""

    def __init__(self, taps: Mapping[str, TapStats]) -> None:
        self._taps = dict(taps)

    def __getitem__(self, name: str) -> TapStats:
        return self._taps[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._taps)

    def __len__(self) -> int:
        return len(self._taps)

    def __repr__(self) -> str:
        return self.table()

    def table(self, limit: int = 20) -> str:
        """The taps whose largest channel stands furthest above their median channel."""
        rows = []
        for name, tap in self.items():
            if (live := tap.absmax[tap.absmax > 0]).size:
                top, median = float(live.max()), float(np.median(live))
                rows.append((top / median, name, int(tap.absmax.argmax()), top, median))
        worst = sorted(rows, reverse=True)[:limit]
        width = max((len(row[1]) for row in worst), default=3)
        lines = [
            f"Worst outliers in {len(self)} taps",
            f"{'tap':<{width}}  channel     absmax     median     ratio",
        ]
        for ratio, name, channel, top, median in worst:
            lines.append(f"{name:<{width}} {channel:8} {top:10.4g} {median:10.4g} {ratio:9.1f}")
        return "\n".join(lines)
