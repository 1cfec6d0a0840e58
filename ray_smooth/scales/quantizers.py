"""Symmetric fake quantization, as compressed-tensors does it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ray_smooth.scales.channels import absmax, grouped, ungrouped
from ray_smooth.scales.number_types import NUMBER_TYPES, NumberType


@dataclass(frozen=True)
class Quantizer:
    type: str  # a name in NUMBER_TYPES
    granularity: Literal["tensor", "token", "channel", "group", "block"]
    group_size: int = 128

    @property
    def numbers(self) -> NumberType:
        return NUMBER_TYPES[self.type]

    @property
    def columns(self) -> int | None:
        """How many columns share a step; None for all."""
        return self.group_size if self.granularity in ("group", "block") else None

    @property
    def rows(self) -> int | None:
        """How many rows share a step; None for all."""
        return {"tensor": None, "block": self.group_size}.get(self.granularity, 1)


@dataclass(frozen=True)
class Scheme:
    activations: Quantizer
    weights: Quantizer

    @property
    def static(self) -> bool:
        return self.activations.granularity == "tensor"

    @property
    def integer(self) -> bool:
        return self.activations.numbers.integer and self.weights.numbers.integer


KV_CACHE = Quantizer("fp8", "tensor")


def step_for(largest: Tensor, quantizer: Quantizer) -> Tensor:
    return (largest / quantizer.numbers.largest).clamp(min=torch.finfo(largest.dtype).tiny)


def quantize(
    x_RC: Tensor, quantizer: Quantizer, static_absmax: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The levels, as floats in groups of columns, and the step of each row's groups."""
    x_RGc = grouped(x_RC, quantizer.columns)
    if static_absmax is not None:
        absmax_RG = static_absmax[..., None, None]
    else:
        absmax_RG = absmax(x_RGc, -1)
        if quantizer.rows != 1 and x_RC.shape[-2]:
            blocks = grouped(absmax_RG.mT, quantizer.rows)
            absmax_RG = ungrouped(
                blocks.amax(-1, keepdim=True).expand_as(blocks), x_RC.shape[-2]
            ).mT
    step_RG = step_for(absmax_RG, quantizer)
    return quantizer.numbers.nearest(x_RGc / step_RG[..., None]), step_RG


def fake_quantize(
    x_RC: Tensor, quantizer: Quantizer, static_absmax: Tensor | None = None
) -> Tensor:
    """Quantize and restore matrices. `static_absmax`, one for each matrix, gives a static range."""
    levels_RGc, step_RG = quantize(x_RC, quantizer, static_absmax)
    return ungrouped(levels_RGc.mul_(step_RG[..., None]), x_RC.shape[-1])
