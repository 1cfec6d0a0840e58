"""Quantizers and schemes: a number format with its granularity, and a pair of those."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from torch import Tensor

from ray_smooth.numbers.formats import FORMATS, NumberFormat
from ray_smooth.numbers.levels import Levels


@dataclass(frozen=True)
class Quantizer:
    type: str  # a name in FORMATS
    granularity: Literal["tensor", "token", "channel", "group", "block"]
    group_size: int = 128
    variant: NumberFormat | None = None  # a kernel's own form of that type

    @cached_property
    def format(self) -> NumberFormat:
        return replace(self.variant or FORMATS[self.type], rows=self.rows, columns=self.columns)

    @property
    def levels(self) -> Levels:
        return FORMATS[self.type].levels

    @property
    def columns(self) -> int | None:
        """How many columns share a step; None for all."""
        return self.group_size if self.granularity in ("group", "block") else None

    @property
    def rows(self) -> int | None:
        """How many rows share a step; None for all."""
        return {"tensor": None, "block": self.group_size}.get(self.granularity, 1)

    def __str__(self) -> str:
        size = f" of {self.columns}" if self.columns else ""
        return f"per {self.granularity}{size}"


@dataclass(frozen=True)
class Scheme:
    activations: Quantizer | None  # None leaves them as they are
    weights: Quantizer

    @property
    def static(self) -> bool:
        """Whether one step from calibration serves all the activations."""
        return self.activations is not None and self.activations.granularity == "tensor"

    @property
    def needs_range(self) -> bool:
        """Whether the activations' range must come from calibration."""
        return self.activations is not None and self.activations.format.has_one_range

    @property
    def solvable(self) -> bool:
        return self.weights.levels.even and bool(self.smoothed_activations or not self.static)

    @property
    def smoothed_activations(self) -> Quantizer | None:
        """None also for uneven levels, whose error follows each value whatever its scale."""
        return self.activations if self.activations and self.activations.levels.even else None

    @property
    def gains_by_rotation(self) -> bool:
        sides = filter(None, (self.activations, self.weights))
        return not self.static and all(side.levels.integer for side in sides)

    def __str__(self) -> str:
        inputs, weights = self.activations, f"{self.weights.type} weights {self.weights}"
        return f"{inputs.type} activations {inputs} and {weights}" if inputs else weights


KV_CACHE = Quantizer("fp8", "tensor")


def fake_quantize(
    x_RC: Tensor, quantizer: Quantizer, static_absmax: Tensor | None = None
) -> Tensor:
    """Quantize and restore matrices. `static_absmax`, one for each matrix, gives a static range."""
    return quantizer.format.computed(quantizer.format.nearest(x_RC, static_absmax))
