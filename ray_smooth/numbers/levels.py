"""The number types that a scheme may use, as one table."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_EXPONENT_BITS = 0x7F800000  # of a float32


@dataclass(frozen=True)
class NumberType:
    """A symmetric type. A value is stored as the level nearest to `value / step`."""

    bits: int
    integer: bool
    largest: float  # step = absmax / largest
    nearest: Callable[[Tensor], Tensor]  # the nearest levels; it may overwrite its argument
    group_size: int | None = None  # if the type fixes it
    global_scale: bool = False  # whether a step is an FP8 number over one scale for the tensor

    @property
    def even(self) -> bool:
        """Whether its levels lie evenly enough for the solver's model of the noise."""
        return self.integer or self.bits == 4


def _nearest_int8(x: Tensor) -> Tensor:
    return x.round_().clamp_(-128, 127)


def _nearest_int4(x: Tensor) -> Tensor:
    return x.round_().clamp_(-8, 7)


def _nearest_fp8(x: Tensor) -> Tensor:
    """The same values as a cast to float8_e4m3fn and back, which takes a CPU far longer."""
    return _nearest_float(x, largest=448, least_normal=2**-6, mantissa_bits=3)


def _nearest_fp4(x: Tensor) -> Tensor:
    """The levels are ±0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    return _nearest_float(x, largest=6, least_normal=1, mantissa_bits=1)


def _nearest_float(x: Tensor, largest: float, least_normal: float, mantissa_bits: int) -> Tensor:
    """The nearest levels of a small float type. A tie goes to every other one, and -0 becomes 0.

    Adding a float32 whose last bit is worth the gap between levels rounds to that gap.
    """
    values = x.float().clamp_(-largest, largest)
    power_of_two = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    power_of_two.clamp_(min=least_normal)
    shift = 1.5 * 2 ** (23 - mantissa_bits)  # a float32 has 23 bits after the point
    return values.add_(power_of_two, alpha=shift).sub_(power_of_two, alpha=shift).to(x.dtype)


NUMBER_TYPES = {
    "int8": NumberType(8, True, 127.5, _nearest_int8),
    "fp8": NumberType(8, False, 448.0, _nearest_fp8),
    "int4": NumberType(4, True, 7.5, _nearest_int4),
    "nvfp4": NumberType(4, False, 6.0, _nearest_fp4, group_size=16, global_scale=True),
}
