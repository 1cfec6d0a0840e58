"""GPTQ's columns as a Triton kernel. `_round_block` in gptq.py does the same, and is its oracle.

Each column waits for the one before it, so torch takes hundreds of launches for a block.
Rows are independent, and a program keeps a block of a few of them in its registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ray_smooth.numbers.formats import NumberFormat
from ray_smooth.numbers.levels import FloatLevels

_OUTPUTS = 64  # of one program


@triton.jit  # type: ignore[untyped-decorator]
def _nearest(x, LARGEST: tl.constexpr, LEAST: tl.constexpr, SHIFT: tl.constexpr):  # type: ignore[no-untyped-def]
    """As `FloatLevels.nearest`. For integers, LEAST is 0 and the gap is always 1."""
    if LEAST == 0:
        x = tl.minimum(tl.maximum(x, -LARGEST - 0.5), LARGEST - 0.5)
        shift = tl.full(x.shape, SHIFT, tl.float32)
    else:
        x = tl.minimum(tl.maximum(x, -LARGEST), LARGEST)
        power_of_two = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shift = tl.maximum(power_of_two, LEAST) * SHIFT
    return (x + shift) - shift


@triton.jit  # type: ignore[untyped-decorator]
def _kernel(  # type: ignore[no-untyped-def]
    target,
    now,
    step,
    share,
    outputs,
    target_stride,
    now_stride,
    step_stride,
    LARGEST: tl.constexpr,
    LEAST: tl.constexpr,
    SHIFT: tl.constexpr,
    FP8_PRODUCTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    matrix = tl.program_id(1).to(tl.int64)
    target, now = target + matrix * target_stride, now + matrix * now_stride
    step, share = step + matrix * step_stride, share + matrix * COLUMNS * COLUMNS
    rows_O = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    own_c = tl.arange(0, PADDED)
    places_cO = own_c[:, None] * outputs + rows_O[None, :]
    inside_cO = (own_c < COLUMNS)[:, None] & (rows_O < outputs)[None, :]
    wanted_cO = tl.load(target + places_cO, mask=inside_cO, other=0.0)
    now_cO = tl.load(now + places_cO, mask=inside_cO, other=0.0)
    for j in range(COLUMNS):
        is_own_c1 = (own_c == j)[:, None]
        wanted_O = tl.sum(tl.where(is_own_c1, wanted_cO, 0.0), 0)
        step_O = tl.load(step + j * outputs + rows_O, mask=rows_O < outputs, other=1.0)
        rounded_O = _nearest(tl.div_rn(wanted_O, step_O), LARGEST, LEAST, SHIFT) * step_O
        if FP8_PRODUCTS:
            rounded_O = _nearest(rounded_O, 448.0, 2.0**-6, 1.5 * 2**20)
        error_O = tl.sum(tl.where(is_own_c1, now_cO, 0.0), 0) - rounded_O
        now_cO = tl.where(is_own_c1, error_O[None, :], now_cO)
        later_c = (own_c > j) & (own_c < COLUMNS)
        share_c = tl.load(share + own_c * COLUMNS + j, mask=later_c, other=0.0)
        wanted_cO += share_c[:, None] * error_O[None, :]
    tl.store(now + places_cO, now_cO, mask=inside_cO)


def constants(form: NumberFormat, columns: int) -> dict[str, float]:
    """What the kernel is compiled for."""
    levels = form.levels
    least, bits = (
        (levels.least_normal, levels.mantissa_bits) if isinstance(levels, FloatLevels) else (0, 0)
    )
    return {
        "LARGEST": levels.largest,
        "LEAST": float(least),
        "SHIFT": 1.5 * 2 ** (23 - bits),
        "FP8_PRODUCTS": form.steps.rounds_products,
        "COLUMNS": columns,
        "PADDED": triton.next_power_of_2(columns),
        "OUTPUTS": _OUTPUTS,
    }


def round_block(
    target_BcO: Tensor, now_BcO: Tensor, step_BcO: Tensor, share_Bcc: Tensor, form: NumberFormat
) -> None:
    """Round a block's columns in turn, and leave in `now_BcO` how much each one's error grows."""
    matrices, columns, outputs = target_BcO.shape
    # The kernel takes each matrix as one piece of memory.
    tensors = [
        x if x[0].is_contiguous() else x.contiguous() for x in (target_BcO, now_BcO, step_BcO)
    ]
    launch = _kernel[triton.cdiv(outputs, _OUTPUTS), matrices]
    with torch.cuda.device_of(target_BcO):
        strides = (x.stride(0) for x in tensors)
        sizes = outputs, *strides
        launch(*tensors, share_Bcc.contiguous(), *sizes, **constants(form, columns))
    if tensors[1] is not now_BcO:
        now_BcO.copy_(tensors[1])
