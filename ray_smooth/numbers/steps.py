"""Step rules: which values a step can have, which of them are worth trying, and how it is stored.

`shared_absmax` is the largest value of a whole matrix, or of all that vLLM fuses into one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from ray_smooth.numbers.levels import EXPONENT_BITS, FP4, FP8, Levels
from ray_smooth.numbers.packing import Stored, TensorSpec

ONE_SCALE = TensorSpec(torch.float32, (1,))
HEADROOM = 2.0  # of a global scale: for searched steps, and for text that calibration has not seen

_MULTIPLES, _FIRST_MULTIPLE, _MULTIPLE_GAP = 11, 1.07, 0.043  # of absmax / largest
_USUAL_MULTIPLE = 0.9
_NEIGHBOURS = -2, 6  # among the FP8 numbers, which lie about 9% apart
_LEAST_FP8_CODE, _LARGEST_FP8_CODE = 8, 0x7E  # Marlin takes a step of a lower code for 0
_MANTISSA = 1 << 23  # a float32's last bit is worth 1 / this
_INT4_REACH = 8  # the largest size of an int4 level


@dataclass(frozen=True)
class StepRule:
    """A step is any float, and puts its group's largest value on the largest level."""

    dtype: torch.dtype = torch.float32
    searched: ClassVar[bool] = False  # for so few levels that cutting the largest value may pay
    has_global_scale: ClassVar[bool] = False
    signed: ClassVar[bool] = False
    found_again: ClassVar[bool] = False  # a server finds the plain steps anew, from the values
    rounds_products: ClassVar[bool] = False  # see `Fp8UnderRowScale`

    def in_model(self, dtype: torch.dtype) -> Self:
        """The rule for a model of this dtype."""
        return self

    def plain(self, absmax: Tensor, levels: Levels, shared_absmax: Tensor | None = None) -> Tensor:
        return (absmax / levels.largest).clamp(min=torch.finfo(absmax.dtype).tiny)

    def candidates(self, plain_OG: Tensor, shared_absmax: Tensor | None) -> Tensor:
        """The steps to try, along a new first axis. Each can be stored exactly."""
        return plain_OG[None]

    def allows(self, steps: Callable[[], Tensor]) -> bool:
        """Whether a source's steps, of the right dtype, may go into an export as they are."""
        return True

    def unit(self, step_OG: Tensor) -> Tensor:
        """With `rounds_products`, level x step is rounded to an FP8 number of these."""
        raise NotImplementedError

    def products(self, levels_OGc: Tensor, step_OG: Tensor) -> Tensor:
        """Level x step, as the kernel computes it. It overwrites the levels."""
        return levels_OGc.mul_(step_OG[..., None])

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
class ModelFloats(StepRule):
    """A step has the model's own dtype, as the kernels for packed integers need."""

    def in_model(self, dtype: torch.dtype) -> Self:
        return replace(self, dtype=dtype)

    def plain(self, absmax: Tensor, levels: Levels, shared_absmax: Tensor | None = None) -> Tensor:
        return self._storable(absmax / levels.largest)

    def _storable(self, step: Tensor) -> Tensor:
        info = torch.finfo(self.dtype)
        least = max(info.tiny * info.eps, torch.finfo(torch.float32).tiny)
        return step.to(self.dtype).float().clamp(min=least)


@dataclass(frozen=True)
class SearchedFloats(ModelFloats):
    searched: ClassVar[bool] = True

    def plain(self, absmax: Tensor, levels: Levels, shared_absmax: Tensor | None = None) -> Tensor:
        return StepRule.plain(self, absmax, levels)  # only a candidate is ever stored

    def candidates(self, plain_OG: Tensor, shared_absmax: Tensor | None) -> Tensor:
        return self._storable(_multiples(plain_OG))


@dataclass(frozen=True)
class SignedFloats(SearchedFloats):
    """A step may be negative. Then a group's largest value can take -8, which has no opposite."""

    signed: ClassVar[bool] = True


@dataclass(frozen=True)
class Fp8UnderRowScale(SearchedFloats):
    """W4A8-FP8's rule: a step is an FP8 number times its row's unit, and so is level x step.

    A server finds the unit as it loads the steps, from the row's largest.
    """

    rounds_products: ClassVar[bool] = True

    def candidates(self, plain_OG: Tensor, shared_absmax: Tensor | None) -> Tensor:
        """All have the same largest step, so any choice among them keeps the row's unit."""
        # A unit has FP8's four bits, so that its product with an FP8 number fits into bfloat16.
        mantissa_O1, exponent_O1 = torch.frexp(self.unit(plain_OG) * _USUAL_MULTIPLE)
        unit_O1 = torch.ldexp(FP8.nearest(mantissa_O1), exponent_O1).clamp_(min=2**-100)
        top, is_largest_OG = FP8.largest / _INT4_REACH, plain_OG == plain_OG.amax(-1, keepdim=True)
        units_KOG = FP8.nearest(_multiples(plain_OG) / unit_O1).clamp_(FP8.least_normal, top)
        return self._storable(units_KOG.masked_fill_(is_largest_OG, top) * unit_O1)

    def allows(self, steps: Callable[[], Tensor]) -> bool:
        return False

    def unit(self, step_OG: Tensor) -> Tensor:
        return step_OG.amax(-1, keepdim=True) / FP8.largest * _INT4_REACH

    def products(self, levels_OGc: Tensor, step_OG: Tensor) -> Tensor:
        unit_O1 = self.unit(step_OG)
        units_OG = FP8.nearest(FP8.nearest(step_OG / unit_O1 * _INT4_REACH) / _INT4_REACH)
        return FP8.nearest(levels_OGc.mul_(units_OG[..., None])).mul_(unit_O1[..., None])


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

    def candidates(self, plain_OG: Tensor, shared_absmax: Tensor | None) -> Tensor:
        scale = global_scale(shared_absmax)[..., None, None]
        code_OG = (plain_OG * scale).to(self.dtype).view(torch.uint8).short()
        code_KOG = code_OG + _counting(*_NEIGHBOURS, code_OG)
        code_KOG.clamp_(_LEAST_FP8_CODE, _LARGEST_FP8_CODE)
        return code_KOG.byte().view(self.dtype).float() / scale

    def describe(self, shape: tuple[int, ...]) -> dict[str, TensorSpec]:
        return {"weight_global_scale": ONE_SCALE} | super().describe(shape)

    def pack(self, steps: Tensor, shared_absmax: Tensor | None) -> dict[str, Tensor]:
        scale = global_scale(shared_absmax)
        return super().pack(steps * scale, None) | {"weight_global_scale": scale.reshape(1)}

    def pack_input(self, absmax: Tensor, levels: Levels) -> dict[str, Tensor]:
        return {"input_global_scale": global_scale(absmax)}


@dataclass(frozen=True)
class PowersOfTwo(StepRule):
    """The MX formats' rule: a step is a power of two, and a byte holds its exponent plus 127.

    The plain step is the least that cuts no value. With `doubles_from`, it doubles only where the
    largest value's mantissa is at least that, and cuts the value below.
    """

    dtype: torch.dtype = torch.uint8
    doubles_from: float | None = None
    least: ClassVar[float] = 2**-125

    def plain(self, absmax: Tensor, levels: Levels, shared_absmax: Tensor | None = None) -> Tensor:
        power = 2 ** math.floor(math.log2(levels.largest))
        mantissa = self.doubles_from or levels.largest / power + 1 / _MANTISSA
        carried = absmax.float().view(torch.int32) + round((2 - mantissa) * _MANTISSA)
        return ((carried & EXPONENT_BITS).view(torch.float32) / power).clamp_(min=self.least)

    def pack(self, steps: Tensor, shared_absmax: Tensor | None) -> dict[str, Tensor]:
        return super().pack(steps.view(torch.int32) // _MANTISSA, None)

    def unpack(self, stored: Stored) -> Tensor:
        return stored["weight_scale"].view(torch.float8_e8m0fnu).float()


@dataclass(frozen=True)
class SearchedPowers(PowersOfTwo):
    searched: ClassVar[bool] = True

    def candidates(self, plain_OG: Tensor, shared_absmax: Tensor | None) -> Tensor:
        return torch.stack([plain_OG, plain_OG * 2, plain_OG / 2])


@dataclass(frozen=True)
class DeepGemmPowers(StepRule):
    """The rule by which DeepGEMM rounds FP8 blocks again: powers of two, stored as floats."""

    found_again: ClassVar[bool] = True

    def plain(self, absmax: Tensor, levels: Levels, shared_absmax: Tensor | None = None) -> Tensor:
        return PowersOfTwo().plain(absmax.clamp(min=1e-4), levels)

    def allows(self, steps: Callable[[], Tensor]) -> bool:
        return bool((torch.frexp(steps()).mantissa == 0.5).all())


def _counting(start: int, stop: int, like: Tensor) -> Tensor:
    """Whole numbers along an axis that comes before those of `like`."""
    numbers = torch.arange(start, stop, dtype=like.dtype, device=like.device)
    return numbers.view(-1, *[1] * like.dim())


def _multiples(plain_OG: Tensor) -> Tensor:
    return plain_OG * (_FIRST_MULTIPLE - _MULTIPLE_GAP * _counting(0, _MULTIPLES, plain_OG))


def global_scale(shared_absmax: Tensor | None) -> Tensor:
    """NVFP4's divisor, which makes a tensor's largest step fit into FP8."""
    assert shared_absmax is not None
    return FP8.largest * FP4.largest / (HEADROOM * shared_absmax.clamp(min=1e-20))
