"""What `fused.py` computes, in torch's own operations and without a float32 copy."""

import torch
from torch import Tensor

_BLOCK_ROWS = 128


def later_columns(x_TC: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's absmax and sum of squares, without the rows whose numbers are in `first`."""
    if x_TC.dtype == torch.float64:
        x_TC = x_TC.float()
    tokens, width = x_TC.shape
    size_TC = x_TC.new_empty(tokens + -tokens % _BLOCK_ROWS, width)
    torch.abs(x_TC, out=size_TC[:tokens])
    size_TC[tokens:].zero_()
    size_TC.index_fill_(0, first, 0)
    # In blocks, each thread reads the rows that it wrote. That is several times faster.
    top_C = size_TC.view(-1, _BLOCK_ROWS, width).amax(1).amax(0)
    return top_C.float(), _sum_of_squares(size_TC)


def _sum_of_squares(x_TC: Tensor) -> Tensor:
    """A batch norm's weight gradient is torch's one sum of products that widens as it reads."""
    ones_C = x_TC.new_ones(x_TC.shape[1], dtype=torch.float32)
    gradients: tuple[Tensor, ...] = torch.ops.aten.native_batch_norm_backward(
        grad_out=x_TC,
        input=x_TC,
        weight=ones_C,
        running_mean=None,
        running_var=None,
        save_mean=torch.zeros_like(ones_C),
        save_invstd=ones_C,
        train=True,
        eps=0.0,
        output_mask=[False, True, False],
    )
    return gradients[1]
