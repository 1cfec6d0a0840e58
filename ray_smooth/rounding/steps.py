"""Searches each group's step, for weights with so few levels that the largest value may be cut."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ray_smooth.numbers.formats import Grid, NumberFormat
from ray_smooth.numbers.groups import grouped
from ray_smooth.utils.devices import kind_of

_BLOCK_VALUES = {"cpu": 1 << 17, "cuda": 1 << 26}  # a CPU does best within its cache


def search_grid(
    w_OC: Tensor, energy_C: Tensor, form: NumberFormat, shared_absmax: Tensor | None
) -> Grid:
    """Of the format's candidates, those with the least Σ_j E[x_j²] (w_j - rounded w_j)²."""
    if not form.steps.searched:
        return Grid(form.plain_steps(w_OC, shared_absmax).expand(len(w_OC), -1))
    rows = max(_BLOCK_VALUES[kind_of(w_OC.device)] // w_OC.shape[1], 1)
    return joined([_best(some_OC, energy_C, form, shared_absmax) for some_OC in w_OC.split(rows)])


def joined(grids: Sequence[Grid]) -> Grid:
    """One grid for the rows of all."""
    zeros = [grid.zero_OG for grid in grids if grid.zero_OG is not None]
    return Grid(torch.cat([grid.step_OG for grid in grids]), torch.cat(zeros) if zeros else None)


def _best(w_OC: Tensor, energy_C: Tensor, form: NumberFormat, shared_absmax: Tensor | None) -> Grid:
    grids, errors = list(form.grids(w_OC, shared_absmax)), []
    for grid in grids:
        error_OC = form.computed(form.nearest(w_OC, shared_absmax, grid)).sub_(w_OC)
        errors.append(grouped(error_OC.square_().mul_(energy_C), form.columns).sum(-1))
    best_1OG = torch.stack(errors).nan_to_num_(torch.inf).min(0, keepdim=True).indices
    steps, zeros = [g.step_OG for g in grids], [g.zero_OG for g in grids if g.zero_OG is not None]
    return Grid(*(torch.stack(some).gather(0, best_1OG)[0] for some in (steps, zeros) if some))
