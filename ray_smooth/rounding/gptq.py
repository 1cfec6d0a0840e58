"""Rounds a matrix column by column, and lets the later columns make up for each error (GPTQ).

It lowers e H eᵀ for each row's error e, where H = E[x xᵀ]. docs/rounding.md has the method.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ray_smooth.numbers.formats import Grid, NumberFormat
from ray_smooth.numbers.levels import FP8
from ray_smooth.smoothing.problem import Rows
from ray_smooth.utils.gpus import HAS_TRITON
from ray_smooth.utils.pulse import step_done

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


@dataclass(frozen=True)
class Factors:
    """All that GPTQ needs of H. Matrices that read one input share it."""

    order_BC: Tensor  # columns of more energy go first
    shares: Sequence[Tensor]  # for each pass, in that order

    @classmethod
    def of(cls, rows: Rows, energy_BC: Tensor) -> Self:
        """It holds at most three matrices of H's size, of which each may take many gigabytes."""
        energy_BC, order_BC = energy_BC.sort(descending=True, stable=True)
        batch_B1 = torch.arange(len(order_BC), device=order_BC.device)[:, None]
        # One axis at a time. For both at once, a GPU would make 24 bytes of indices for each entry.
        correlation_BCC = correlations(rows)[batch_B1, order_BC]
        correlation_BCC = correlation_BCC.gather(2, order_BC[:, None].expand_as(correlation_BCC))
        # With H = U Uᵀ and U upper triangular, column j takes U_ij / U_jj of each earlier error
        # e_i. That gives the same levels as GPTQ's factor of H⁻¹, and needs no inverse.
        upper_BCC = torch.linalg.cholesky(correlation_BCC.flip(1, 2)).flip(1, 2)
        first_BCC, later_BCC = (_as_shares(x, energy_BC) for x in (upper_BCC.mT, correlation_BCC))
        return cls(order_BC, [first_BCC, *[later_BCC] * _REFINEMENTS])


def compensate(w_BOC: Tensor, grid: Grid, factors: Factors, form: NumberFormat) -> Tensor:
    """The weights, moved onto a grid that has the rows of all the matrices."""
    step_BOG = grid.step_OG.unflatten(0, w_BOC.shape[:2])
    if grid.zero_OG is not None:  # moving a weight and its levels alike changes no error
        shift_BOG = grid.zero_OG.view_as(step_BOG) * step_BOG
        shift_BOC = shift_BOG.repeat_interleave(form.columns or 1, 2)[..., : w_BOC.shape[2]]
        return _on_steps(w_BOC + shift_BOC, step_BOG, factors, form).sub_(shift_BOC)
    if form.steps.rounds_products:
        unit_BO1 = form.steps.unit(step_BOG)
        return _on_steps(w_BOC / unit_BO1, step_BOG / unit_BO1, factors, form).mul_(unit_BO1)
    return _on_steps(w_BOC, step_BOG, factors, form)


def _on_steps(w_BOC: Tensor, step_BOG: Tensor, factors: Factors, form: NumberFormat) -> Tensor:
    order_BC, batch_B1 = factors.order_BC, torch.arange(len(w_BOC), device=w_BOC.device)[:, None]
    w_BCO, step_BGO = w_BOC.mT[batch_B1, order_BC], step_BOG.mT.contiguous()
    group_BC = order_BC // (form.columns or w_BOC.shape[2])
    error_BCO = torch.zeros_like(w_BCO)
    for number, share_BCC in enumerate(factors.shares):
        for start in range(0, w_BCO.shape[1], _PANEL_COLUMNS):
            panel, known = slice(start, start + _PANEL_COLUMNS), slice(None if number else start)
            error_BCO[:, panel] += _round_panel(
                w_BCO[:, panel].baddbmm(share_BCC[:, panel, known], error_BCO[:, known]),
                w_BCO[:, panel] - error_BCO[:, panel],
                step_BGO[batch_B1, group_BC[:, panel]],
                share_BCC[:, panel, panel],
                form,
            )
            step_done()
    error_BCO[batch_B1, order_BC] = w_BCO.sub_(error_BCO)  # which only lends its memory
    return error_BCO.mT


def _as_shares(matrix_BCC: Tensor, energy_BC: Tensor) -> Tensor:
    """Overwrites entry (j, i) with the share of column i's error that column j takes."""
    size_BC = energy_BC.sqrt()
    own_BC = matrix_BCC.diagonal(dim1=1, dim2=2) * size_BC
    matrix_BCC.mul_(size_BC[:, None]).div_(own_BC[..., None]).diagonal(dim1=1, dim2=2).zero_()
    return matrix_BCC


def _round_panel(
    target_BcO: Tensor, now_BcO: Tensor, step_BcO: Tensor, share_Bcc: Tensor, form: NumberFormat
) -> Tensor:
    """Round a panel's blocks in turn. Returns how much each column's error grows."""
    round_block = _block_rounder(target_BcO)
    for start in range(0, target_BcO.shape[1], _BLOCK_COLUMNS):
        block = slice(start, start + _BLOCK_COLUMNS)
        round_block(
            target_BcO[:, block].baddbmm(share_Bcc[:, block, :start], now_BcO[:, :start]),
            now_BcO[:, block],
            step_BcO[:, block],
            share_Bcc[:, block, block],
            form,
        )
    return now_BcO


def _block_rounder(x: Tensor) -> Callable[[Tensor, Tensor, Tensor, Tensor, NumberFormat], None]:
    if x.is_cuda and HAS_TRITON:
        from ray_smooth.rounding.kernel import round_block

        return round_block
    return _round_block


def _round_block(
    target_BcO: Tensor, now_BcO: Tensor, step_BcO: Tensor, share_Bcc: Tensor, form: NumberFormat
) -> None:
    """Round a block's columns in turn, and leave in `now_BcO` how much each one's error grows."""
    for j, (target_B1O, now_B1O, step_B1O) in enumerate(
        zip(*(x.split(1, 1) for x in (target_BcO, now_BcO, step_BcO)), strict=True)
    ):
        wanted_B1O = target_B1O.baddbmm(share_Bcc[:, j : j + 1, :j], now_BcO[:, :j])
        levels_B1O = form.levels.nearest(wanted_B1O.div_(step_B1O))
        if form.steps.rounds_products:
            now_B1O.sub_(FP8.nearest(levels_B1O.mul_(step_B1O)))
        else:
            now_B1O.addcmul_(levels_B1O, step_B1O, value=-1)
