"""Symmetric fake quantization, as compressed-tensors does it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ray_smooth.scales.channels import grouped, ungrouped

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


def fake_quantize(x_RC: Tensor, quantizer: Quantizer, absmax: Tensor | None = None) -> Tensor:
    """Quantize and restore matrices. `absmax`, one for each matrix, gives a static range."""
    x_RGc = grouped(x_RC, quantizer.columns)
    if absmax is not None:
        top_RG = absmax[..., None, None]
    else:
        top_RG = x_RGc.abs().amax(-1)
        if quantizer.rows != 1:
            blocks = grouped(top_RG.mT, quantizer.rows)
            top_RG = ungrouped(blocks.amax(-1, keepdim=True).expand_as(blocks), x_RC.shape[-2]).mT
    step = (top_RG / _LARGEST[quantizer.type]).clamp(min=torch.finfo(x_RC.dtype).tiny)[..., None]
    levels = x_RGc / step
    if quantizer.type == "int8":
        levels = levels.round_().clamp_(-128, 127)
    else:
        levels = levels.clamp_(-448, 448).to(torch.float8_e4m3fn).to(x_RC.dtype)
    return ungrouped(levels.mul_(step), x_RC.shape[-1])
