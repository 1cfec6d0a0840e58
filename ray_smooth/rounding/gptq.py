"""Rounds a matrix column by column, and lets the later columns make up for each error (GPTQ).

It lowers e H eᵀ for each row's error e, where H = E[x xᵀ]. docs/rounding.md has the method.
"""

import torch
from torch import Tensor

from ray_smooth.numbers.formats import NumberFormat
from ray_smooth.smoothing.problem import Rows

# A wide panel makes the product with all the other columns twice as fast on a CPU. Narrow blocks
# within it keep each column's own product small.
_PANEL_COLUMNS, _BLOCK_COLUMNS = 128, 32
_LEAST_DAMPING, _DAMPING_BY_WIDTH = 0.4, 0.5
_REFINEMENTS = 1


def correlations(rows: Rows) -> Tensor:
    """The channels' correlations, shrunk towards none as far as the sample is small.

    This is H scaled to a diagonal of 1, with each channel damped by a share of its own diagonal.
    """
    x_BRC = rows.values_BRC * rows.weights_BR.sqrt()[..., None]
    x_BRC /= x_BRC.norm(dim=1, keepdim=True).clamp(min=1e-30)
    damping_B = _LEAST_DAMPING + _DAMPING_BY_WIDTH * x_BRC.shape[2] / (rows.weights_BR > 0).sum(1)
    found_BCC = (x_BRC.mT @ x_BRC).div_(1 + damping_B[:, None, None])
    found_BCC.diagonal(dim1=1, dim2=2).fill_(1)
    return found_BCC


def compensate(
    w_BOC: Tensor,
    step_BOG: Tensor,
    energy_BC: Tensor,
    correlation_BCC: Tensor,
    form: NumberFormat,
) -> Tensor:
    """The weights, moved onto the levels of these steps. Columns of more energy go first."""
    energy_BC, order_BC = energy_BC.sort(descending=True, stable=True)
    batch_B1 = torch.arange(len(w_BOC), device=w_BOC.device)[:, None]
    # One axis at a time. For both at once, a GPU would make 24 bytes of indices for each entry.
    columns_BCC = order_BC[:, None].expand_as(correlation_BCC)
    correlation_BCC = correlation_BCC[batch_B1, order_BC].gather(2, columns_BCC)
    # With H = U Uᵀ and U upper triangular, column j takes U_ij / U_jj of each earlier error e_i.
    # That gives the same levels as GPTQ's factor of H⁻¹, and needs no inverse.
    upper_BCC = torch.linalg.cholesky(correlation_BCC.flip(1, 2)).flip(1, 2)

    w_BCO, step_BGO = w_BOC.mT[batch_B1, order_BC], step_BOG.mT.contiguous()
    group_BC = order_BC // (form.columns or w_BOC.shape[2])
    error_BCO = torch.zeros_like(w_BCO)
    for number, matrix_BCC in enumerate([upper_BCC.mT, *[correlation_BCC] * _REFINEMENTS]):
        share_BCC = _shares(matrix_BCC, energy_BC)
        for start in range(0, w_BCO.shape[1], _PANEL_COLUMNS):
            panel, known = slice(start, start + _PANEL_COLUMNS), slice(None if number else start)
            error_BCO[:, panel] += _round_panel(
                w_BCO[:, panel].baddbmm(share_BCC[:, panel, known], error_BCO[:, known]),
                w_BCO[:, panel] - error_BCO[:, panel],
                step_BGO[batch_B1, group_BC[:, panel]],
                share_BCC[:, panel, panel],
                form,
            )
    rounded_BCO = torch.empty_like(w_BCO)
    rounded_BCO[batch_B1, order_BC] = w_BCO.sub_(error_BCO)
    return rounded_BCO.mT


def _shares(matrix_BCC: Tensor, energy_BC: Tensor) -> Tensor:
    """Entry (j, i) is the share of column i's error that column j takes."""
    size_BC = energy_BC.sqrt()
    share_BCC = matrix_BCC * size_BC[:, None]
    share_BCC /= (matrix_BCC.diagonal(dim1=1, dim2=2) * size_BC)[..., None]
    share_BCC.diagonal(dim1=1, dim2=2).zero_()
    return share_BCC


def _round_panel(
    target_BcO: Tensor, now_BcO: Tensor, step_BcO: Tensor, share_Bcc: Tensor, form: NumberFormat
) -> Tensor:
    """Round a panel's blocks in turn. Returns how much each column's error grows."""
    for start in range(0, target_BcO.shape[1], _BLOCK_COLUMNS):
        block = slice(start, start + _BLOCK_COLUMNS)
        _round_block(
            target_BcO[:, block].baddbmm(share_Bcc[:, block, :start], now_BcO[:, :start]),
            now_BcO[:, block],
            step_BcO[:, block],
            share_Bcc[:, block, block],
            form,
        )
    return now_BcO


def _round_block(
    target_BcO: Tensor, now_BcO: Tensor, step_BcO: Tensor, share_Bcc: Tensor, form: NumberFormat
) -> None:
    """Round a block's columns in turn, and leave in `now_BcO` how much each one's error grows."""
    for j, (target_B1O, now_B1O, step_B1O) in enumerate(
        zip(*(x.split(1, 1) for x in (target_BcO, now_BcO, step_BcO)), strict=True)
    ):
        wanted_B1O = target_B1O.baddbmm(share_Bcc[:, j : j + 1, :j], now_BcO[:, :j])
        now_B1O.addcmul_(form.levels.nearest(wanted_B1O.div_(step_B1O)), step_B1O, value=-1)
