"""Keeps scales within what the stored tensors can hold."""

import torch
from torch import Tensor

_WIDEST = 2.0**16  # in either direction
_MARGIN = 4.0  # below overflow


def normalize(scale: Tensor) -> Tensor:
    """A common factor changes no error, so take the one that gives a geometric mean of 1."""
    return scale / scale.log().mean(-1, keepdim=True).exp()


def factor_range(
    size_C: Tensor, dtype: torch.dtype, smallest: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The factors that neither overflow nor flush channels whose largest values are `size_C`."""
    info = torch.finfo(dtype)
    low_C = torch.where(size_C > 0, max(smallest, info.tiny * _MARGIN) / size_C, 0.0)
    high_C = min(info.max, torch.finfo(torch.float32).max) / _MARGIN / size_C
    return low_C.clamp(1 / _WIDEST, 1), high_C.clamp(1, _WIDEST)


def least_gain(dtype: torch.dtype, snapped: bool) -> float:
    """How near to 0 a norm's `1 + w` may come. It loses bits there, which `snap` can offset."""
    return 1 / 32 if snapped else max(1 / 32, 64 * torch.finfo(dtype).eps)


def constrain(
    scale: Tensor, low: Tensor, high: Tensor, power_of_two: bool, source: Tensor | None = None
) -> Tensor:
    """`source` holds each source row's absmax, as a share of a range that others use too.

    The common factor then keeps the divided rows within that range, so the others' step stays.
    """
    scale = normalize(scale).nan_to_num(1.0)
    if power_of_two:
        scale = scale.log2().round().exp2()
    if source is not None:
        factor = (source / scale).amax(-1, keepdim=True)
        factor = factor.log2().ceil().exp2() if power_of_two else factor
        scale = scale * torch.where(factor > 0, factor, 1.0)
    if not power_of_two:
        return scale.clamp(low, high)
    exponent = scale.log2().round().clamp(low.log2().ceil(), high.log2().floor())
    return ((exponent.int() + 127) << 23).view(torch.float32)  # exact, which exp2 need not be


def snap(scale_C: Tensor, weight_C: Tensor, offset: float, dtype: torch.dtype) -> Tensor:
    """The scale that a norm really applies, once its divided weight is rounded to `dtype`."""
    before_C = weight_C + offset
    after_C = (before_C / scale_C - offset).to(dtype).float() + offset
    return torch.where(
        (before_C != 0) & (after_C != 0) & (scale_C != 1), before_C / after_C, scale_C
    )
