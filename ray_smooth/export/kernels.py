"""The table of kernels: what each server makes of a scheme, and on which GPUs.

It follows the source of vLLM 0.36 and of SGLang 1.0.1. A GPU is its compute capability.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

from ray_smooth.numbers import packing, steps
from ray_smooth.numbers.formats import FORMATS, NumberFormat
from ray_smooth.numbers.quantizers import Quantizer, Scheme

UNSUPPORTED, FINER, FULL = range(3)  # FINER: the activations are rounded less, or not at all


@dataclass(frozen=True)
class Runs:
    """A server runs a scheme in full from the first of `gpus` to below the second."""

    gpus: tuple[float, float] = (0, math.inf)
    elsewhere: int = FINER

    @property
    def has_gpus(self) -> bool:
        return self.gpus[1] > 0

    def support(self, gpu: float) -> int:
        return FULL if self.gpus[0] <= gpu < self.gpus[1] else self.elsewhere


@dataclass(frozen=True)
class Kernel:
    """A side is a format's name and its granularity."""

    activations: str | None
    weights: str
    vllm: Runs = Runs()
    sglang: Runs | None = Runs()  # None if it refuses the scheme
    routed: bool = False  # whether it is for routed experts, or for all other linear layers
    # The kernel's own form of a side's format, where it has one.
    activations_as: NumberFormat | None = None
    weights_as: NumberFormat | None = None
    group_sizes: tuple[int, ...] = ()  # if it takes only some
    multiple: int = 1  # it must divide the inputs and the outputs, on each rank
    linear_backend: str | None = None  # the one that vLLM must be told to use
    dtype: str | None = None  # the one that the model must run in
    absorbs: bool = False  # both servers multiply such a `kv_b_proj` into its neighbours unchanged
    biased: bool = False  # it takes experts that have biases


_BLOCKS = replace(FORMATS["fp8"], steps=steps.DeepGemmPowers(), columns=128)
_FLASHINFER_MXFP4 = replace(FORMATS["mxfp4"], steps=steps.PowersOfTwo())
_INT8_WORDS = replace(FORMATS["int8"], steps=steps.ModelFloats(), packing=packing.integer_words(8))
_SIGNED = replace(FORMATS["int4"], steps=steps.SignedFloats())
_INT4_BYTES = replace(FORMATS["int4"], packing=packing.INTEGER_BYTES)
_INT4_FP8 = replace(FORMATS["int4"], steps=steps.Fp8UnderRowScale(), columns=128)

GROUPS = (32, 64, 128)
_FROM_ADA, _BLACKWELL, _NO_GPU = Runs((8.9, math.inf)), Runs((10, math.inf)), Runs((0, 0))
_FROM_HOPPER = Runs((9, math.inf))
_TO_HOPPER, _HOPPER = Runs((7.5, 10), UNSUPPORTED), Runs((9, 10), UNSUPPORTED)
_ONLY_FROM_ADA, _ONLY_BLACKWELL = (
    replace(x, elsewhere=UNSUPPORTED) for x in (_FROM_ADA, _BLACKWELL)
)

_INT4 = Kernel(
    None, "int4 group", weights_as=_SIGNED, group_sizes=GROUPS, absorbs=True, biased=True
)
_INT4_ASYM = Kernel(None, "int4_asym group", group_sizes=GROUPS, multiple=8, absorbs=True)
_INT8 = Kernel(None, "int8 group", group_sizes=GROUPS, weights_as=_INT8_WORDS, absorbs=True)
_NVFP4A16 = Kernel(None, "nvfp4 group")
_NVFP4 = Kernel("nvfp4 group", "nvfp4 group", _BLACKWELL, _BLACKWELL)
_MXFP4A16 = Kernel(None, "mxfp4 group", biased=True)
_MXFP4 = Kernel("mxfp4 group", "mxfp4 group", _BLACKWELL, _NO_GPU)
_MXFP8 = Kernel("mxfp8 group", "mxfp8 group", _BLACKWELL, _ONLY_BLACKWELL, absorbs=True)
_W8A8 = Kernel("int8 token", "int8 channel", _TO_HOPPER, _TO_HOPPER)
_W4A8 = Kernel("int8 token", "int4 group", _TO_HOPPER, None, group_sizes=GROUPS, absorbs=True)
_W4AFP8 = Kernel("fp8 token", "int4 group", _HOPPER, weights_as=_INT4_FP8, dtype="bfloat16")
_FP8 = [
    Kernel("fp8 token", "fp8 channel", _FROM_ADA, _FROM_ADA),
    Kernel("fp8 tensor", "fp8 tensor", _FROM_ADA, _FROM_ADA),
    # Where DeepGEMM does not run, the activations' steps need not be powers of two.
    Kernel(
        "fp8 group", "fp8 block", _FROM_HOPPER, _BLACKWELL, False, _BLOCKS, _BLOCKS, absorbs=True
    ),
]

_DENSE = [
    *(_INT4, _INT4_ASYM, _INT8, _NVFP4A16, _NVFP4, _MXFP8, _W8A8, *_FP8),
    replace(_MXFP4A16, linear_backend="marlin"),  # the others would round its activations
    replace(_MXFP4, activations_as=_FLASHINFER_MXFP4),
    replace(_W4A8, linear_backend="humming"),  # the others would not round its activations
    replace(_W4AFP8, sglang=None, multiple=128),
    replace(_INT8, weights="int8 channel", group_sizes=()),
    replace(_W8A8, weights="int8 tensor"),
    replace(_W8A8, activations="int8 tensor"),
    replace(_W8A8, activations="int8 tensor", weights="int8 tensor"),
    Kernel("fp8 token", "fp8 tensor", _FROM_ADA, _FROM_ADA),
    Kernel("fp8 tensor", "fp8 channel", _FROM_ADA, _FROM_ADA),
]
_ROUTED = [
    *(_INT4, _INT8, _NVFP4A16, _NVFP4, _MXFP4A16, _MXFP4),
    replace(_INT4_ASYM, sglang=None),  # its loader takes the zero points for transposed ones
    *(replace(kernel, sglang=_ONLY_FROM_ADA) for kernel in _FP8),
    replace(_MXFP8, sglang=None),
    replace(_W8A8, sglang=None),
    replace(_W4A8, vllm=Runs((0, 0), UNSUPPORTED), weights_as=_INT4_BYTES),  # only on Arm CPUs
    replace(_W4AFP8, sglang=_HOPPER, multiple=256),
]
KERNELS = [*_DENSE, *(replace(kernel, routed=True) for kernel in _ROUTED)]


@cache
def find_kernel(scheme: Scheme, routed: bool) -> Kernel | None:
    sides = scheme.activations, scheme.weights
    wanted = [*(side and f"{side.type} {side.granularity}" for side in sides), routed]
    return next((k for k in KERNELS if [k.activations, k.weights, k.routed] == wanted), None)


@cache
def as_computed(scheme: Scheme, routed: bool) -> Scheme:
    """The scheme in its kernel's own formats, so that every stage works on the kernel's grid."""

    def side(quantizer: Quantizer, variant: NumberFormat | None) -> Quantizer:
        size = (variant and variant.columns) or quantizer.group_size
        return replace(quantizer, variant=variant, group_size=size)

    if not (kernel := find_kernel(scheme, routed)):
        return scheme
    inputs = scheme.activations and side(scheme.activations, kernel.activations_as)
    return Scheme(inputs, side(scheme.weights, kernel.weights_as))
