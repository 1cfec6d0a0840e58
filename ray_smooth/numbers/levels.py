"""The levels of each number type: the values that it can hold, before any step multiplies them."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

EXPONENT_BITS = 0x7F800000  # of a float32


@dataclass(frozen=True)
class Levels:
    """Signed integers. A value is stored as the level nearest to `value / step`."""

    bits: int
    largest: float  # step = absmax / largest
    even: bool = True  # whether they lie about evenly. Otherwise their gaps grow with their size
    integer: ClassVar[bool] = True

    def nearest(self, x: Tensor) -> Tensor:
        """The nearest levels. It may overwrite its argument."""
        return x.round_().clamp_(-self.largest - 0.5, self.largest - 0.5)


@dataclass(frozen=True, kw_only=True)
class FloatLevels(Levels):
    least_normal: float
    mantissa_bits: int
    integer: ClassVar[bool] = False

    def nearest(self, x: Tensor) -> Tensor:
        """A tie goes to every other level, and -0 becomes 0. A cast takes a CPU far longer.

        Adding a float32 whose last bit is worth the gap between levels rounds to that gap.
        """
        values = x.float().clamp_(-self.largest, self.largest)
        power_of_two = (values.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
        power_of_two.clamp_(min=self.least_normal)
        shift = 1.5 * 2 ** (23 - self.mantissa_bits)  # a float32 has 23 bits after the point
        return values.add_(power_of_two, alpha=shift).sub_(power_of_two, alpha=shift).to(x.dtype)


def integers(bits: int) -> Levels:
    return Levels(bits, 2 ** (bits - 1) - 0.5)


FP8 = FloatLevels(8, 448.0, even=False, least_normal=2**-6, mantissa_bits=3)
FP4 = FloatLevels(4, 6.0, least_normal=1, mantissa_bits=1)  # ±0, 0.5, 1, 1.5, 2, 3, 4 and 6
