"""Rounds a matrix's rows in blocks, and lets the later rows make up for the errors of the earlier.

It lowers tr(G E H Eᵀ) for the error E, where G is the covariance of the gradients at the outputs.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ray_smooth.numbers.formats import Grid
from ray_smooth.rounding import gptq
from ray_smooth.rounding.damping import damped
from ray_smooth.smoothing.problem import floor

BLOCKS = 6
_DAMPING = 0.5

# From the targets of some rows, and those rows' numbers, to their rounded values and their grid.
RoundRows = Callable[[Tensor, Tensor], tuple[Tensor, Grid]]


def factors_of(covariance_BOO: Tensor) -> gptq.Factors:
    energy_BO = floor(covariance_BOO.diagonal(dim1=1, dim2=2), 0.01)
    size_BO = energy_BO.sqrt()
    correlation_BOO = covariance_BOO / size_BO[:, None] / size_BO[..., None]
    return gptq.Factors.of(*damped(correlation_BOO, energy_BO, torch.full_like(size_BO, _DAMPING)))


def in_blocks(w_BOC: Tensor, factors: gptq.Factors, round_rows: RoundRows) -> tuple[Tensor, Grid]:
    """The rounded matrices and their grid. `factors` are of each one's G, or of one for all."""
    order_BO = factors.order_BC.expand(len(w_BOC), -1)
    error_BOC, rounded_BOC = of_rows(w_BOC, order_BO), torch.empty_like(w_BOC)
    grids, start = [], 0
    for rows_Br in order_BO.chunk(BLOCKS, 1):
        block = slice(start, start := start + rows_Br.shape[1])
        pull_BrC = factors.first_BCC[:, block, : block.start] @ error_BOC[:, : block.start]
        target_BrC = error_BOC[:, block] + factors.correction(block, pull_BrC)
        rounded_BrC, grid = round_rows(target_BrC, rows_Br)
        error_BOC[:, block] -= rounded_BrC  # until now it held the weights
        rounded_BOC[_batch(rows_Br), rows_Br] = rounded_BrC
        grids.append(grid)
    return rounded_BOC, Grid.joined(grids, 1).map(partial(of_rows, rows_Br=order_BO.argsort()))


def of_rows(x_BO: Tensor, rows_Br: Tensor | None) -> Tensor:
    """Each matrix's own choice of its rows, or all."""
    return x_BO if rows_Br is None else x_BO[_batch(rows_Br), rows_Br]


def _batch(rows_Br: Tensor) -> Tensor:
    return torch.arange(len(rows_Br), device=rows_Br.device)[:, None]
