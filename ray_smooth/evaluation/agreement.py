"""Judges, token by token, whether a server computes what the evaluation measured.

A distance is the mean, over the held-out tokens, of the difference between two log-probabilities.
The server runs in its own dtype, so it rounds activations to other levels than the evaluation did.
Two right runs then have errors of one size that are partly independent, and so lie up to √2 of
that size apart.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ray_smooth.evaluation.predictions import ORIGINAL, SMOOTHED

LogProbs = Mapping[str, Sequence[float]]  # of ORIGINAL and SMOOTHED

_ORIGINAL_LIMITS = {"float32": 0.01, "bfloat16": 0.15, "float16": 0.15}
_MARGIN, _SAMPLING, _FLOOR = 1.2, 3.0, 1e-4


@dataclass(frozen=True)
class Agreement:
    tokens: int
    dtype: str
    expected_loss: float  # from the original to the export, both in the evaluation
    served_loss: float  # from the evaluation's original to the served export
    export_gap: float  # between the export in the evaluation and the served one
    original_gap: float  # the same for the original: the server's own noise

    @property
    def _slack(self) -> float:
        return _MARGIN + _SAMPLING / math.sqrt(self.tokens)

    @property
    def loss_limit(self) -> float:
        return self._slack * math.hypot(self.expected_loss, self.original_gap) + _FLOOR

    @property
    def gap_limit(self) -> float:
        apart = math.sqrt(2) * self.expected_loss
        return self._slack * math.hypot(apart, self.original_gap) + _FLOOR

    def failure(self) -> str | None:
        if not self.original_gap <= (limit := _ORIGINAL_LIMITS[self.dtype]):
            return (
                f"even for the original model, its log-probabilities are {self.original_gap:.3g} "
                f"from transformers' (the limit is {limit:g})"
            )
        if not self.served_loss <= self.loss_limit:
            return (
                f"the export's log-probabilities are {self.served_loss:.3g} from the original's, "
                f"where the evaluation found {self.expected_loss:.3g} "
                f"(the limit is {self.loss_limit:.3g})"
            )
        if not self.export_gap <= self.gap_limit:
            return (
                f"the export's log-probabilities are {self.export_gap:.3g} from the evaluation's "
                f"(the limit is {self.gap_limit:.3g})"
            )
        return None


def compare(evaluated: LogProbs, served: LogProbs, dtype: str) -> Agreement:
    return Agreement(
        tokens=len(evaluated[ORIGINAL]),
        dtype=dtype,
        expected_loss=_distance(evaluated[SMOOTHED], evaluated[ORIGINAL]),
        served_loss=_distance(served[SMOOTHED], evaluated[ORIGINAL]),
        export_gap=_distance(served[SMOOTHED], evaluated[SMOOTHED]),
        original_gap=_distance(served[ORIGINAL], evaluated[ORIGINAL]),
    )


def _distance(one: Sequence[float], other: Sequence[float]) -> float:
    """A value that is not finite counts as very far, which a record can still hold."""
    return float(np.nan_to_num(np.abs(np.subtract(one, other)), nan=1e9, posinf=1e9).mean())
