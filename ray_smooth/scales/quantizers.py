"""Symmetric fake quantization, as compressed-tensors does it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ray_smooth.scales.channels import absmax, grouped, ungrouped

_LARGEST = {"int8": 127.5, "fp8": 448.0}


@dataclass(frozen=True)
class Quantizer:
    type: Literal["int8", "fp8"]
    granularity: Literal["tensor", "token", "channel", "group", "block"]
    group_size: int = 128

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
        return self.activations.type == self.weights.type == "int8"


KV_CACHE = Quantizer("fp8", "tensor")


def step_for(absmax: Tensor, quantizer: Quantizer) -> Tensor:
    return (absmax / _LARGEST[quantizer.type]).clamp(min=torch.finfo(absmax.dtype).tiny)


def quantize(
    x_RC: Tensor, quantizer: Quantizer, top: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The levels, as floats in groups of columns, and the step of each row's groups."""
    x_RGc = grouped(x_RC, quantizer.columns)
    if top is not None:
        top_RG = top[..., None, None]
    else:
        top_RG = absmax(x_RGc, -1)
        if quantizer.rows != 1 and x_RC.shape[-2]:
            blocks = grouped(top_RG.mT, quantizer.rows)
            top_RG = ungrouped(blocks.amax(-1, keepdim=True).expand_as(blocks), x_RC.shape[-2]).mT
    step_RG = step_for(top_RG, quantizer)
    levels_RGc = x_RGc / step_RG[..., None]
    if quantizer.type == "int8":
        return levels_RGc.round_().clamp_(-128, 127), step_RG
    return levels_RGc.clamp_(-448, 448).to(torch.float8_e4m3fn).to(x_RC.dtype), step_RG


def fake_quantize(x_RC: Tensor, quantizer: Quantizer, top: Tensor | None = None) -> Tensor:
    """Quantize and restore matrices. `top`, one for each matrix, gives a static range."""
    levels_RGc, step_RG = quantize(x_RC, quantizer, top)
    return ungrouped(levels_RGc.mul_(step_RG[..., None]), x_RC.shape[-1])
