"""The ranges that static scales are made from. docs/export.md has the rule for FP8."""

import math
from collections.abc import Set
from pathlib import Path

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.errors import SmoothError
from ray_smooth.export.selection import Selection
from ray_smooth.numbers.levels import FP8
from ray_smooth.stats.store import read_column

# FP8's steps stop shrinking at 1/28,672 of its range. At this ratio of the range to the typical
# value, that adds about 1% to the rounding noise.
_FP8_SPAN = 2048
_MOST_HEADROOM = 32  # times the largest value seen


def static_ranges(
    selection: Selection, stats: Path, folds: Folds, aligned: Set[str] = frozenset()
) -> dict[str, float]:
    """Each static tap's range after the folds. A layer's experts share one.

    It is the largest value seen, or more for an FP8 input that can have headroom at no cost.
    The scales of `aligned` taps count on a step that is a power of two.
    """
    if not selection.static_taps:
        return {}
    absmax = read_column(stats, "absmax")
    ranges = {
        tap: float(folds.shrink(tap, torch.from_numpy(absmax[tap])).max())
        for tap in selection.static_taps
    }
    widest = _widest_fp8_ranges(selection, stats, folds)
    for taps in selection.shared_ranges:
        ranges |= dict.fromkeys(taps, max(ranges[tap] for tap in taps))
        if own := {tap: widest[tap] for tap in taps if tap in widest}:
            widest |= dict.fromkeys(own, _typical(torch.tensor([*own.values()])))
    if silent := [tap for tap, largest in ranges.items() if not largest > 0]:
        raise SmoothError(
            f"The activation {silent[0]} was zero for every calibration token, so it gives no "
            "static scale. Calibrate on other text, name its module in quant.ignore, or choose a "
            "dynamic scheme."
        )
    for tap, wide in widest.items():
        largest = ranges[tap]
        ranges[tap] = min(max(largest, wide), _MOST_HEADROOM * largest)
        if tap in aligned:
            nearest, least = (math.log2(one / FP8.largest) for one in (ranges[tap], largest))
            ranges[tap] = FP8.largest * 2 ** max(round(nearest), math.ceil(least))
    return ranges


def _widest_fp8_ranges(selection: Selection, stats: Path, folds: Folds) -> dict[str, float]:
    """For each static FP8 input, the widest range that keeps its typical channel's precision."""
    taps = selection.static_fp8_taps
    squares = read_column(stats, "later_mean_square") if taps else {}
    return {
        tap: _FP8_SPAN * _typical(folds.shrink(tap, torch.from_numpy(squares[tap]).sqrt()))
        for tap in taps
    }


def _typical(sizes: Tensor) -> float:
    """The median of the sizes above 0, or 0 if there are none."""
    return float(sizes[sizes > 0].median().nan_to_num(0))
