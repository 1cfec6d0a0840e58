"""Step rules: which values a step can have, which of them are worth trying, and how it is stored.

`shared_absmax` is the largest value of a whole matrix, or of all that vLLM fuses into one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from ray_smooth.numbers.levels import FP4, FP8, Levels
from ray_smooth.numbers.packing import Stored, TensorSpec

ONE_SCALE = TensorSpec(torch.float32, (1,))
HEADROOM = 2.0  # of a global scale: for searched steps, and for text that calibration has not seen

_MULTIPLES = [1.07 - 0.043 * n for n in range(11)]  # of absmax / largest
_NEIGHBOURS = range(-2, 6)  # among the FP8 numbers, which lie about 9% apart
_LARGEST_FP8_CODE = 0x7E


@dataclass(frozen=True)
class StepRule:
    """A step is any float, and puts its group's largest value on the largest level."""

    dtype: torch.dtype = torch.float32
    searched: ClassVar[bool] = False  # for so few levels that cutting the largest value may pay
    has_global_scale: ClassVar[bool] = False

    def in_model(self, dtype: torch.dtype) -> Self:
        """The rule for a model of this dtype."""
        return self

    def plain(self, absmax: Tensor, levels: Levels, shared_absmax: Tensor | None = None) -> Tensor:
        return (absmax / levels.largest).clamp(min=torch.finfo(absmax.dtype).tiny)

    def candidates(self, plain_OG: Tensor, shared_absmax: Tensor | None) -> Iterator[Tensor]:
        """The steps to try. Each can be stored exactly."""
        yield plain_OG

    def describe(self, shape: tuple[int, ...]) -> dict[str, TensorSpec]:
        return {"weight_scale": TensorSpec(self.dtype, shape)}

    def pack(self, steps: Tensor, shared_absmax: Tensor | None) -> dict[str, Tensor]:
        return {"weight_scale": steps.to(self.dtype, copy=True).contiguous()}

    def unpack(self, stored: Stored) -> Tensor:
        return stored["weight_scale"].float() / stored.get("weight_global_scale", 1)

    def pack_input(self, absmax: Tensor, levels: Levels) -> dict[str, Tensor]:
        """The tensor that holds the static range of a module's input."""
        return {"input_scale": self.plain(absmax, levels)}


@dataclass(frozen=True)
class SearchedFloats(StepRule):
    """A step has the model's own dtype, as vLLM's int4 kernels need."""

    searched: ClassVar[bool] = True

    def in_model(self, dtype: torch.dtype) -> Self:
        return replace(self, dtype=dtype)

    def candidates(self, plain_OG: Tensor, shared_absmax: Tensor | None) -> Iterator[Tensor]:
        info = torch.finfo(self.dtype)
        least = max(info.tiny * info.eps, torch.finfo(torch.float32).tiny)
        for multiple in _MULTIPLES:
            yield (plain_OG * multiple).to(self.dtype).float().clamp_(min=least)


@dataclass(frozen=True)
class Fp8UnderGlobalScale(StepRule):
    """NVFP4's rule: a step is an FP8 number, divided by one scale for the whole matrix."""

    dtype: torch.dtype = torch.float8_e4m3fn
    searched: ClassVar[bool] = True
    has_global_scale: ClassVar[bool] = True

    def plain(self, absmax: Tensor, levels: Levels, shared_absmax: Tensor | None = None) -> Tensor:
        if shared_absmax is None:  # the zero stands in for a matrix without rows
            shared_absmax = torch.nn.functional.pad(absmax.flatten(-2), (0, 1)).amax(-1)
        scale = global_scale(shared_absmax)[..., None, None]
        stored_RG = FP8.nearest(absmax / levels.largest * scale)
        return (stored_RG / scale).clamp(min=torch.finfo(absmax.dtype).tiny)

    def candidates(self, plain_OG: Tensor, shared_absmax: Tensor | None) -> Iterator[Tensor]:
        scale = global_scale(shared_absmax)
        code_OG = (plain_OG * scale).to(self.dtype).view(torch.uint8).short()
        for offset in _NEIGHBOURS:
            neighbour_OG = (code_OG + offset).clamp_(1, _LARGEST_FP8_CODE).byte()
            yield neighbour_OG.view(self.dtype).float() / scale

    def describe(self, shape: tuple[int, ...]) -> dict[str, TensorSpec]:
        return {"weight_global_scale": ONE_SCALE} | super().describe(shape)

    def pack(self, steps: Tensor, shared_absmax: Tensor | None) -> dict[str, Tensor]:
        scale = global_scale(shared_absmax)
        return super().pack(steps * scale, None) | {"weight_global_scale": scale.reshape(1)}

    def pack_input(self, absmax: Tensor, levels: Levels) -> dict[str, Tensor]:
        return {"input_global_scale": global_scale(absmax)}


@dataclass(frozen=True)
class PowersOfTwo(StepRule):
    """MXFP4's rule, in which a byte holds a step's exponent. Only sources have it."""

    dtype: torch.dtype = torch.uint8

    def unpack(self, stored: Stored) -> Tensor:
        return stored["weight_scale"].view(torch.float8_e8m0fnu).float()


def global_scale(shared_absmax: Tensor | None) -> Tensor:
    """NVFP4's divisor, which makes a tensor's largest step fit into FP8."""
    assert shared_absmax is not None
    return FP8.largest * FP4.largest / (HEADROOM * shared_absmax.clamp(min=1e-20))
