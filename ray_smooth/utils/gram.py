"""xᵀx in little over half the work of a plain product."""

from torch import Tensor

_STRIPS, _LEAST_WIDTH = 8, 192


def gram(x_RC: Tensor) -> Tensor:
    """It computes the strips above the diagonal, and mirrors them. Leading axes are a batch."""
    columns = x_RC.shape[-1]
    found_CC = x_RC.new_empty((*x_RC.shape[:-2], columns, columns))
    width = max(-(-columns // _STRIPS), _LEAST_WIDTH)
    for start in range(0, columns, width):
        own, later = slice(start, start + width), slice(start + width, None)
        found_CC[..., own, start:] = strip = x_RC[..., own].mT @ x_RC[..., start:]
        found_CC[..., later, own] = strip[..., width:].mT
    return found_CC
