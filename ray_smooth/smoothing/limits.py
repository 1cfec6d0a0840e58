"""Keeps scales within what the stored tensors can hold."""

import torch
from torch import Tensor

TRUSTED_TOKENS = 256

_WIDEST = 2.0**16  # in either direction
_MARGIN = 4.0  # below overflow


def normalize(scale: Tensor) -> Tensor:
    """Divide the scales by their geometric mean. A common factor changes no error."""
    return scale / scale.log().mean(-1, keepdim=True).exp()


def factor_range(
    size_C: Tensor, dtype: torch.dtype, smallest: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The factors that neither overflow nor flush channels whose largest values are `size_C`."""
    info = torch.finfo(dtype)
    low_C = torch.where(size_C > 0, max(smallest, info.tiny * _MARGIN) / size_C, 0.0)
    high_C = min(info.max, torch.finfo(torch.float32).max) / _MARGIN / size_C
    return low_C.clamp(1 / _WIDEST, 1), high_C.clamp(1, _WIDEST)


def within_range(bound_C: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The factors that keep channels from overflowing, given a bound that needs no margin."""
    high_C = (torch.finfo(dtype).max / bound_C).clamp(1, _WIDEST)
    return torch.full_like(high_C, 1 / _WIDEST), high_C


def least_gain(dtype: torch.dtype, snapped: bool) -> float:
    """How near to 0 a norm's `1 + w` may come. It loses bits there, which `snap` can offset."""
    return 1 / 32 if snapped else max(1 / 32, 64 * torch.finfo(dtype).eps)


def keep_range(scale: Tensor, source: Tensor, power_of_two: bool) -> Tensor:
    """The common factor that keeps `source`, divided, within 1 and as near to it as may be."""
    factor = (source / scale).amax(-1, keepdim=True)
    factor = factor.log2().ceil().exp2() if power_of_two else factor
    return torch.where(factor > 0, factor, 1.0)


def settle(scale: Tensor, power_of_two: bool) -> Tensor:
    scale = normalize(scale).nan_to_num(1.0)
    return scale.log2().round().exp2() if power_of_two else scale


def bound(scale: Tensor, low: Tensor, high: Tensor, power_of_two: bool) -> Tensor:
    if not power_of_two:
        return scale.clamp(low, high)
    exponent = scale.log2().round().clamp(low.log2().ceil(), high.log2().floor())
    return ((exponent.int() + 127) << 23).view(torch.float32)  # exact, which exp2 need not be


def trust(tokens_B: Tensor) -> Tensor:
    """The power to which an expert's scales are raised: few tokens say little about the next."""
    return (tokens_B / TRUSTED_TOKENS).sqrt().clamp(max=1)[:, None]


def snap(scale_C: Tensor, weight_C: Tensor, offset: float, dtype: torch.dtype) -> Tensor:
    """The scale that a norm really applies, once its divided weight is rounded to `dtype`."""
    before_C = weight_C + offset
    after_C = (before_C / scale_C - offset).to(dtype).float() + offset
    return torch.where(
        (before_C != 0) & (after_C != 0) & (scale_C != 1), before_C / after_C, scale_C
    )
