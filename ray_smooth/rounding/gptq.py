"""Rounds a matrix column by column, and lets the later columns make up for each error (GPTQ).

It lowers e H eᵀ for each row's error e, where H = E[x xᵀ]. docs/rounding.md has the method.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Self

import torch
from torch import Tensor

from ray_smooth.numbers.formats import Grid, NumberFormat
from ray_smooth.numbers.levels import FP8
from ray_smooth.utils.gpus import HAS_TRITON
from ray_smooth.utils.pulse import step_done

# A wide panel makes the product with all the other columns twice as fast on a CPU. Narrow blocks
# within it keep each column's own product small.
PANEL_COLUMNS, _BLOCK_COLUMNS = 128, 32
_REFINEMENTS = 1


@dataclass(frozen=True)
class Factors:
    """All that GPTQ needs of H. Matrices that read one input share it."""

    order_BC: Tensor  # columns of more energy go first
    # In that order, entry (j, i) is the share of column i's error that column j takes.
    first_BCC: Tensor  # where the later columns are still free
    later_BCC: Tensor  # where all the others are fixed
    costs_BC: Tensor  # of a unit of squared error in the first case

    @classmethod
    def of(cls, correlation_BCC: Tensor, energy_BC: Tensor, group: int | None = None) -> Self:
        """With `group`, so many neighbouring columns stay together.

        It holds at most three matrices of H's size, of which each may take many gigabytes.
        """
        order_BC = energy_BC.argsort(descending=True, stable=True)
        if group:
            turn_BG = (
                energy_BC.unflatten(1, (-1, group)).amax(2).argsort(descending=True, stable=True)
            )
            turn_BC = turn_BG.argsort().gather(1, order_BC // group)
            order_BC = order_BC.gather(1, turn_BC.argsort(stable=True))
        energy_BC = energy_BC.gather(1, order_BC)
        batch_B1 = torch.arange(len(order_BC), device=order_BC.device)[:, None]
        # One axis at a time. For both at once, a GPU would make 24 bytes of indices for each entry.
        correlation_BCC = correlation_BCC[batch_B1, order_BC]
        correlation_BCC = correlation_BCC.gather(2, order_BC[:, None].expand_as(correlation_BCC))
        # With H = U Uᵀ and U upper triangular, column j takes U_ij / U_jj of each earlier error
        # e_i. That gives the same levels as GPTQ's factor of H⁻¹, and needs no inverse.
        upper_BCC = _cholesky(correlation_BCC.flip(1, 2)).flip(1, 2)
        costs_BC = upper_BCC.diagonal(dim1=1, dim2=2).square() * energy_BC
        first_BCC, later_BCC = (_as_shares(x, energy_BC) for x in (upper_BCC.mT, correlation_BCC))
        return cls(order_BC, first_BCC, later_BCC, costs_BC)

    def ordered(self, w_BOC: Tensor) -> Tensor:
        """A copy of the matrices, with their columns in this order and as their first axis."""
        return w_BOC.mT[self._batch(), self.order_BC]

    def restored(self, w_BCO: Tensor, spare_BCO: Tensor) -> Tensor:
        """The reverse, in the memory of `spare_BCO`."""
        spare_BCO[self._batch(), self.order_BC] = w_BCO
        return spare_BCO.mT

    def correction(self, run: slice, pull_BcO: Tensor) -> Tensor:
        """How far a run of columns should move, given its shares of all the errors before it."""
        shares_Bcc = self.first_BCC[:, run, run]
        return torch.linalg.solve_triangular(shares_Bcc, pull_BcO, upper=False, unitriangular=True)

    def _batch(self) -> Tensor:
        return torch.arange(len(self.order_BC), device=self.order_BC.device)[:, None]


def compensate(w_BOC: Tensor, grid: Grid, factors: Factors, form: NumberFormat) -> Tensor:
    """The weights, moved onto a grid that has an axis for the matrices."""
    unit_BO1 = form.steps.unit(grid.step_OG) if form.steps.rounds_products else None
    if unit_BO1 is not None:
        w_BOC, grid = w_BOC / unit_BO1, Grid(grid.step_OG / unit_BO1)
    w_BCO = factors.ordered(w_BOC)
    error_BCO = torch.zeros_like(w_BCO)
    sweep(w_BCO, error_BCO, grid, factors, form, is_first=True)
    moved_BOC = refined(w_BCO, error_BCO, grid, factors, form)
    return moved_BOC if unit_BO1 is None else moved_BOC.mul_(unit_BO1)


def refined(
    w_BCO: Tensor, error_BCO: Tensor, grid: Grid, factors: Factors, form: NumberFormat
) -> Tensor:
    """The rounded matrices, once each weight has moved to its best level given all the others."""
    for _ in range(_REFINEMENTS):
        sweep(w_BCO, error_BCO, grid, factors, form, is_first=False)
    return factors.restored(w_BCO.sub_(error_BCO), error_BCO)


def sweep(
    w_BCO: Tensor,
    error_BCO: Tensor,
    grid: Grid,
    factors: Factors,
    form: NumberFormat,
    is_first: bool,
) -> None:
    """Round each column in turn, and keep `error_BCO` up to date."""
    share_BCC = factors.first_BCC if is_first else factors.later_BCC
    group_BC = factors.order_BC // (form.columns or w_BCO.shape[1])
    by_group = grid.map(lambda x_BOG: x_BOG.mT.contiguous())
    batch_B1 = torch.arange(len(w_BCO), device=w_BCO.device)[:, None]
    for start in range(0, w_BCO.shape[1], PANEL_COLUMNS):
        panel, known = slice(start, start + PANEL_COLUMNS), slice(start if is_first else None)
        error_BCO[:, panel] += round_panel(
            w_BCO[:, panel].baddbmm(share_BCC[:, panel, known], error_BCO[:, known]),
            w_BCO[:, panel] - error_BCO[:, panel],
            by_group.map(itemgetter((batch_B1, group_BC[:, panel]))),
            share_BCC[:, panel, panel],
            form,
        )
        step_done()


def _cholesky(x_BCC: Tensor) -> Tensor:
    """On one thread. LAPACK's last bits follow its threads, and they the number of workers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return torch.linalg.cholesky(x_BCC)
    finally:
        torch.set_num_threads(threads)


def _as_shares(matrix_BCC: Tensor, energy_BC: Tensor) -> Tensor:
    """Overwrites entry (j, i) with the share of column i's error that column j takes."""
    size_BC = energy_BC.sqrt()
    own_BC = matrix_BCC.diagonal(dim1=1, dim2=2) * size_BC
    matrix_BCC.mul_(size_BC[:, None]).div_(own_BC[..., None]).diagonal(dim1=1, dim2=2).zero_()
    return matrix_BCC


def round_panel(
    target_BcO: Tensor, now_BcO: Tensor, grid: Grid, share_Bcc: Tensor, form: NumberFormat
) -> Tensor:
    """Round a panel's blocks in turn. Returns how much each column's error grows.

    `grid` has a step for each weight. It overwrites `now_BcO`.
    """
    step_BcO = grid.step_OG
    if grid.zero_OG is not None:  # moving a weight and its levels alike changes no error
        target_BcO = target_BcO.addcmul(grid.zero_OG, step_BcO)
        now_BcO.addcmul_(grid.zero_OG, step_BcO)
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
