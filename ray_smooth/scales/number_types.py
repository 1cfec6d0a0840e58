"""The number types that a scheme may use, as one table."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class NumberType:
    """A symmetric type. A value is stored as the level nearest to `value / step`."""

    bits: int
    integer: bool
    largest: float  # step = absmax / largest
    dtype: torch.dtype  # holds a level on disk
    nearest: Callable[[Tensor], Tensor]  # the nearest levels; it may overwrite its argument


def _nearest_int8(x: Tensor) -> Tensor:
    return x.round_().clamp_(-128, 127)


def _nearest_fp8(x: Tensor) -> Tensor:
    return x.clamp_(-448, 448).to(torch.float8_e4m3fn).to(x.dtype)


NUMBER_TYPES = {
    "int8": NumberType(8, True, 127.5, torch.int8, _nearest_int8),
    "fp8": NumberType(8, False, 448.0, torch.float8_e4m3fn, _nearest_fp8),
}
