"""A tap's running vectors in one pass over the activation, as a Triton kernel.

As separate operations they read it six times, and that traffic is most of what a hook costs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _TILE_ROWS, _TILE_COLUMNS = 256, 16, 256


@triton.jit  # type: ignore[untyped-decorator]
def _kernel(  # type: ignore[no-untyped-def]
    x,
    first,
    tops,
    squares,
    tokens,
    width,
    stride,
    ROWS: tl.constexpr,
    T: tl.constexpr,
    C: tl.constexpr,
):
    part = tl.program_id(1)
    columns = tl.program_id(0) * C + tl.arange(0, C)
    top = tl.zeros((T, C), tl.float32)
    total = tl.zeros((T, C), tl.float32)
    for start in range(0, ROWS, T):
        rows = part.to(tl.int64) * ROWS + start + tl.arange(0, T)
        wanted = tl.load(first + rows, mask=rows < tokens, other=1) == 0
        inside = wanted[:, None] & (columns < width)[None, :]
        tile = tl.load(x + rows[:, None] * stride + columns[None, :], mask=inside, other=0)
        tile = tile.to(tl.float32)
        top = tl.maximum(top, tl.abs(tile))
        total += tile * tile
    # Each part writes a row of its own, since float atomics would not give the same bytes twice.
    tl.store(tops + part * width + columns, tl.max(top, 0), mask=columns < width)
    tl.store(squares + part * width + columns, tl.sum(total, 0), mask=columns < width)


def later_columns(x_TC: Tensor, first_T: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's absmax and sum of squares, without the rows marked in `first_T`."""
    if x_TC.stride(1) != 1:
        x_TC = x_TC.contiguous()
    tokens, width = x_TC.shape
    parts = triton.cdiv(tokens, _ROWS)
    tops, squares = torch.empty(2, parts, width, dtype=torch.float32, device=x_TC.device)
    launch = _kernel[triton.cdiv(width, _TILE_COLUMNS), parts]
    with torch.cuda.device_of(x_TC):
        launch(
            x_TC,
            first_T,
            tops,
            squares,
            tokens,
            width,
            x_TC.stride(0),
            _ROWS,
            _TILE_ROWS,
            _TILE_COLUMNS,
        )
    return tops.amax(0), squares.sum(0)
