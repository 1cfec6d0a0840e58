"""Confidence intervals for a mean over tokens, from how much whole sequences differ."""

import math
from functools import cache

import mpmath
import numpy as np

CONFIDENCE = 0.95


def half_width(sums_S: np.ndarray, counts_S: np.ndarray) -> float:
    """How far the true mean may lie from `m = Σ sums / Σ counts`. It needs two sequences.

    A sequence's tokens are not independent, so the S sequences are the sample. The result is
    `t √(Σ (sums - m counts)² / (S (S - 1))) / mean(counts)`, with Student's t.
    """
    size, mean = len(sums_S), sums_S.sum() / counts_S.sum()
    variance = np.square(sums_S - mean * counts_S).sum() / (size * (size - 1))
    return float(_student_t(size - 1) * math.sqrt(variance) / counts_S.mean())


def positive_interval(sums_S: np.ndarray, counts_S: np.ndarray) -> list[float]:
    """The interval of a mean that cannot be negative. It is symmetric in the logarithm."""
    mean = float(sums_S.sum() / counts_S.sum())
    if mean <= 0:
        return [mean, mean]
    factor = bounded_exp(half_width(sums_S, counts_S) / mean)
    return [mean / factor, mean * factor]


def bounded_exp(x: float) -> float:
    """JSON has no infinity."""
    return math.exp(min(x, 700))


@cache
def _student_t(freedom: int) -> float:
    def beyond(t: float) -> float:  # the chance of both tails, less the one that is wanted
        chance = mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True)
        return chance - (1 - CONFIDENCE)

    return float(mpmath.findroot(beyond, (1.9, 13), solver="bisect", verify=False))
