"""Moves each channel's scale to where FP8 rounds that channel's values best.

Under steps that are powers of two, a value's error depends only on its mantissa. An outlier channel
that always has about the same size can so be put on a level, or where the levels lie closest.
"""

import torch
from torch import Tensor

from ray_smooth.numbers.levels import FP8
from ray_smooth.numbers.quantizers import Scheme
from ray_smooth.numbers.steps import DeepGemmPowers, PowersOfTwo
from ray_smooth.smoothing.problem import Rows

_OFFSETS = 16  # that are tried, from one power of two to the next


def can_align(scheme: Scheme) -> bool:
    """Whether the activations have such steps, and the weights do not mind a scale's change."""
    inputs = scheme.activations
    if not inputs or inputs.levels != FP8 or scheme.weights.levels != FP8:
        return False
    return scheme.static or isinstance(inputs.format.steps, PowersOfTwo | DeepGemmPowers)


def best_offsets(rows: Rows) -> Tensor:
    """For each channel, the log2 of the divisor from 1 to 2 that leaves the least squared error."""
    errors = []
    for number in range(_OFFSETS):
        x_BRC = rows.values_BRC / 2 ** (number / _OFFSETS)
        error_BRC = _without_limits(x_BRC).sub_(x_BRC).square_()
        errors.append(rows.weights_BR[:, None] @ error_BRC * 4 ** (number / _OFFSETS))
    return torch.cat(errors, 1).argmin(1) / _OFFSETS


def aligned(scale_BC: Tensor, offset_BC: Tensor) -> Tensor:
    """The nearest scales that are a power of two times 2^offset."""
    return ((scale_BC.log2() - offset_BC).round() + offset_BC).exp2()


def _without_limits(x: Tensor) -> Tensor:
    """The nearest numbers with FP8's mantissa, and any exponent."""
    dropped = 23 - FP8.mantissa_bits  # a float32 has 23 bits after the point
    return (x.view(torch.int32) + (1 << dropped - 1)).bitwise_and_(-1 << dropped).view(x.dtype)
