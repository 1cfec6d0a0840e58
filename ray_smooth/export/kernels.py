"""The schemes that vLLM has kernels for, and the GPUs that run them. It follows vLLM's source."""

import math
from dataclasses import dataclass, replace

import torch

from ray_smooth.numbers.formats import NumberFormat
from ray_smooth.numbers.packing import INTEGER_BYTES
from ray_smooth.numbers.quantizers import Scheme

UNSUPPORTED, WEIGHTS_ONLY, FULL = range(3)  # how much of a scheme a GPU runs


@dataclass(frozen=True)
class Kernel:
    """A side is a format's name and its granularity. A GPU is its compute capability."""

    activations: str | None
    weights: str
    routed: bool = False  # whether it is for routed experts, or for all other linear layers
    gpus: tuple[float, float] = (0, math.inf)  # it runs in full from the first to below the second
    elsewhere: int = WEIGHTS_ONLY
    group_sizes: tuple[int, ...] = ()  # if it takes only some
    warning: str | None = None

    def support(self, gpu: float) -> int:
        return FULL if self.gpus[0] <= gpu < self.gpus[1] else self.elsewhere


_INT4_GROUPS, _NO_GPUS = (32, 64, 128), (0, 0)
_INT8, _FP8, _FP4 = (7.5, 10.0), (8.9, math.inf), (10.0, math.inf)
_ARM_ONLY = "vLLM 0.32 runs experts in w4a8 only on Arm CPUs. For GPUs, add quant.experts=w4a16."

_FOR_BOTH = [
    Kernel(None, "int4 group", group_sizes=_INT4_GROUPS),
    Kernel(None, "nvfp4 group"),
    Kernel("nvfp4 group", "nvfp4 group", gpus=_FP4),
    Kernel("int8 token", "int8 channel", gpus=_INT8, elsewhere=UNSUPPORTED),
    Kernel("fp8 token", "fp8 channel", gpus=_FP8),
    Kernel("fp8 tensor", "fp8 tensor", gpus=_FP8),
    Kernel("fp8 group", "fp8 block", gpus=_FP8),
]
KERNELS = [
    *_FOR_BOTH,
    *(replace(kernel, routed=True) for kernel in _FOR_BOTH),
    Kernel("int8 token", "int8 tensor", gpus=_INT8, elsewhere=UNSUPPORTED),
    Kernel("int8 tensor", "int8 channel", gpus=_INT8, elsewhere=UNSUPPORTED),
    Kernel("int8 tensor", "int8 tensor", gpus=_INT8, elsewhere=UNSUPPORTED),
    Kernel("fp8 token", "fp8 tensor", gpus=_FP8),
    Kernel("fp8 tensor", "fp8 channel", gpus=_FP8),
    # Only an optional kernel rounds the activations of w4a8.
    Kernel("int8 token", "int4 group", gpus=_NO_GPUS, group_sizes=_INT4_GROUPS),
    Kernel("int8 token", "int4 group", True, _NO_GPUS, UNSUPPORTED, _INT4_GROUPS, _ARM_ONLY),
]


def find_kernel(scheme: Scheme, routed: bool) -> Kernel | None:
    sides = scheme.activations, scheme.weights
    wanted = [*(side and f"{side.type} {side.granularity}" for side in sides), routed]
    return next((k for k in KERNELS if [k.activations, k.weights, k.routed] == wanted), None)


def stored_format(scheme: Scheme, routed: bool, dtype: torch.dtype) -> NumberFormat:
    """The weights' format as vLLM reads it, in a model of this dtype."""
    form = scheme.weights.format
    unpacked = routed and scheme.activations and form.levels.integer  # its experts take a byte each
    packing = INTEGER_BYTES if unpacked else form.packing
    return replace(form, steps=form.steps.in_model(dtype), packing=packing)
