"""Searches each group's step, for weights with so few levels that the largest value may be cut."""

import torch
from torch import Tensor

from ray_smooth.numbers.formats import NumberFormat
from ray_smooth.numbers.groups import grouped
from ray_smooth.utils.devices import kind_of

_BLOCK_VALUES = {"cpu": 1 << 17, "cuda": 1 << 26}  # a CPU does best within its cache


def search_steps(
    w_OC: Tensor, energy_C: Tensor, form: NumberFormat, shared_absmax: Tensor | None
) -> Tensor:
    """Of the format's candidates, the steps with the least Σ_j E[x_j²] (w_j - rounded w_j)²."""
    plain_OG = form.plain_steps(w_OC, shared_absmax).expand(len(w_OC), -1)
    if not form.steps.searched:
        return plain_OG
    w_OGc, energy_Gc = (grouped(x, form.columns) for x in (w_OC, energy_C))
    rows = max(_BLOCK_VALUES[kind_of(w_OC.device)] // w_OC.shape[1], 1)
    found = []
    for some_OGc, some_OG in zip(w_OGc.split(rows), plain_OG.split(rows), strict=True):
        best_OG, least_OG = some_OG, torch.full_like(some_OG, torch.inf)
        for step_OG in form.steps.candidates(some_OG, shared_absmax):
            step_OG1 = step_OG[..., None]
            rounded_OGc = form.levels.nearest(some_OGc / step_OG1).mul_(step_OG1)
            error_OG = rounded_OGc.sub_(some_OGc).square_().mul_(energy_Gc).sum(-1)
            best_OG = torch.where(error_OG < least_OG, step_OG, best_OG)
            least_OG = torch.minimum(error_OG, least_OG)
        found.append(best_OG)
    return torch.cat(found)
