"""Symmetric fake quantization, as compressed-tensors does it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ray_smooth.numbers.groups import absmax, grouped, ungrouped
from ray_smooth.numbers.levels import NUMBER_TYPES, NumberType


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

    @property
    def has_one_range(self) -> bool:
        """Whether the whole tensor's range sets its step, or its global scale."""
        return self.granularity == "tensor" or self.numbers.global_scale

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
        return self.activations is not None and self.activations.has_one_range

    @property
    def solvable(self) -> bool:
        return all(side.numbers.even for side in (self.activations, self.weights) if side)

    @property
    def gains_by_rotation(self) -> bool:
        sides = filter(None, (self.activations, self.weights))
        return not self.static and all(side.numbers.integer for side in sides)

    def __str__(self) -> str:
        inputs, weights = self.activations, f"{self.weights.type} weights {self.weights}"
        return f"{inputs.type} activations {inputs} and {weights}" if inputs else weights


KV_CACHE = Quantizer("fp8", "tensor")
HEADROOM = 2.0  # of a global scale: for searched steps, and for text that calibration has not seen


def global_scale(largest: Tensor) -> Tensor:
    """NVFP4's divisor, which makes a tensor's largest step fit into FP8."""
    top = NUMBER_TYPES["fp8"].largest * NUMBER_TYPES["nvfp4"].largest
    return top / (HEADROOM * largest.clamp(min=1e-20))


def step_for(largest: Tensor, quantizer: Quantizer) -> Tensor:
    return (largest / quantizer.numbers.largest).clamp(min=torch.finfo(largest.dtype).tiny)


def plain_steps(x_RC: Tensor, quantizer: Quantizer, static_absmax: Tensor | None) -> Tensor:
    """The step of each row's groups, from their largest values or from a static range."""
    if static_absmax is not None and not quantizer.numbers.global_scale:
        return step_for(static_absmax[..., None, None], quantizer)
    absmax_RG = absmax(grouped(x_RC, quantizer.columns), -1)
    if quantizer.numbers.global_scale:
        return _fp8_steps(absmax_RG, quantizer, static_absmax)
    if quantizer.rows != 1 and x_RC.shape[-2]:
        blocks = grouped(absmax_RG.mT, quantizer.rows)
        absmax_RG = ungrouped(blocks.amax(-1, keepdim=True).expand_as(blocks), x_RC.shape[-2]).mT
    return step_for(absmax_RG, quantizer)


def quantize(
    x_RC: Tensor, quantizer: Quantizer, static_absmax: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The levels, as floats in groups of columns, and the step of each row's groups."""
    step_RG = plain_steps(x_RC, quantizer, static_absmax)
    return quantizer.numbers.nearest(grouped(x_RC, quantizer.columns) / step_RG[..., None]), step_RG


def _fp8_steps(absmax_RG: Tensor, quantizer: Quantizer, static_absmax: Tensor | None) -> Tensor:
    if static_absmax is None:  # the zero stands in for a matrix without rows
        static_absmax = torch.nn.functional.pad(absmax_RG.flatten(-2), (0, 1)).amax(-1)
    scale = global_scale(static_absmax)[..., None, None]
    stored_RG = NUMBER_TYPES["fp8"].nearest(absmax_RG / quantizer.numbers.largest * scale)
    return (stored_RG / scale).clamp(min=torch.finfo(absmax_RG.dtype).tiny)


def fake_quantize(
    x_RC: Tensor, quantizer: Quantizer, static_absmax: Tensor | None = None
) -> Tensor:
    """Quantize and restore matrices. `static_absmax`, one for each matrix, gives a static range."""
    levels_RGc, step_RG = quantize(x_RC, quantizer, static_absmax)
    return ungrouped(levels_RGc.mul_(step_RG[..., None]), x_RC.shape[-1])
