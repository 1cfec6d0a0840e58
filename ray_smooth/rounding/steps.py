"""Searches each group's step, for weights with so few levels that the largest value may be cut."""

from operator import itemgetter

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
    return Grid.joined([_best(some, energy_C, form, shared_absmax) for some in w_OC.split(rows)])


def _best(w_OC: Tensor, energy_C: Tensor, form: NumberFormat, shared_absmax: Tensor | None) -> Grid:
    grids, errors = form.grids(w_OC, shared_absmax), []
    for number in range(len(grids.step_OG)):
        rounded = form.nearest(w_OC, shared_absmax, grids.map(itemgetter(number)))
        error_OC = form.computed(rounded).sub_(w_OC)
        errors.append(grouped(error_OC.square_().mul_(energy_C), form.columns).sum(-1))
    best_1OG = torch.stack(errors).nan_to_num_(torch.inf).min(0, keepdim=True).indices
    return grids.map(lambda x_KOG: x_KOG.gather(0, best_1OG)[0])
