"""GPTQ that chooses each group's step as it comes to the group, by what it then makes of it."""

import torch
from torch import Tensor

from ray_smooth.numbers.formats import Grid, NumberFormat
from ray_smooth.rounding import gptq
from ray_smooth.utils.devices import kind_of
from ray_smooth.utils.pulse import step_done

_GROUP_VALUES = {"cpu": 1 << 16, "cuda": 1 << 25}  # of one group's rows at a time, for each step


def can_choose(form: NumberFormat, columns: int) -> bool:
    """Whether the format has steps to choose from, and each whole group may have any of them."""
    is_whole = columns % (form.columns or columns + 1) == 0
    return form.steps.searched and not form.steps.rounds_products and is_whole


def compensate(
    w_BOC: Tensor, absmax_BO: Tensor | None, factors: gptq.Factors, form: NumberFormat
) -> tuple[Tensor, Grid]:
    """The rounded weights and their grid. `absmax_BO` has the range of each row's global scale.

    The order of `factors` must keep each group's columns together.
    """
    assert form.columns
    size, w_BCO, share_BCC = form.columns, factors.ordered(w_BOC), factors.first_BCC
    error_BCO, grids = torch.zeros_like(w_BCO), []
    width = max(gptq.PANEL_COLUMNS // size, 1) * size
    rows = max(_GROUP_VALUES[kind_of(w_BOC.device)] // (len(w_BOC) * size), 1)
    parts = [slice(first, first + rows) for first in range(0, w_BOC.shape[1], rows)]
    for start in range(0, w_BCO.shape[1], width):
        pulls_BpO = share_BCC[:, start : start + width, :start] @ error_BCO[:, :start]
        for number, pull_BcO in enumerate(pulls_BpO.split(size, 1)):
            group = slice(start + number * size, start + (number + 1) * size)
            before = slice(start, group.start)
            pull_BcO = pull_BcO.baddbmm(share_BCC[:, group, before], error_BCO[:, before])
            move_BcO = factors.correction(group, pull_BcO)
            target_BcO, own = w_BCO[:, group] + move_BcO, []
            for part in parts:
                absmax = None if absmax_BO is None else absmax_BO[:, part]
                left_BcO, grid = _best(target_BcO[..., part], absmax, group, factors, form)
                error_BCO[:, group, part] = left_BcO - move_BcO[..., part]
                own.append(grid)
            grids.append(Grid.joined(own, 2))
        step_done()
    place_BG1 = factors.order_BC[:, ::size].argsort()[..., None]
    grid = Grid.joined(grids, 1).map(lambda x_BGO: x_BGO.gather(1, place_BG1.expand_as(x_BGO)).mT)
    return gptq.refined(w_BCO, error_BCO, grid, factors, form), grid


def _best(
    w_BcO: Tensor, absmax_BO: Tensor | None, group: slice, factors: gptq.Factors, form: NumberFormat
) -> tuple[Tensor, Grid]:
    """Round a group with every candidate at once. Each row keeps the errors that cost least."""
    (count, size, rows), w_BO1c = w_BcO.shape, w_BcO.mT[:, :, None]
    grids = form.grids(w_BO1c, absmax_BO).map(lambda x: x[..., 0, 0].transpose(0, 1))
    if form.steps.signed:
        is_up_B1O = w_BcO.amax(1, keepdim=True) > -w_BcO.amin(1, keepdim=True)
        grids = Grid(torch.where(is_up_B1O, -grids.step_OG, grids.step_OG))
    many_BcX = w_BcO.repeat(1, 1, grids.step_OG.shape[1])  # X is each candidate's rows
    each = grids.map(lambda x_BKO: x_BKO.reshape(count, 1, -1).expand_as(many_BcX))
    share_Bcc = factors.first_BCC[:, group, group]
    error_BcX = gptq.round_panel(many_BcX, many_BcX.clone(), each, share_Bcc, form)
    loss_B1X = factors.costs_BC[:, None, group] @ error_BcX.baddbmm(share_Bcc, error_BcX).square_()
    best_B1O = loss_B1X.view(count, -1, rows).nan_to_num_(torch.inf).min(1, keepdim=True).indices
    chosen_Bc1O = best_B1O[:, None].expand(-1, size, -1, -1)
    error_BcO = error_BcX.unflatten(2, (-1, rows)).gather(2, chosen_Bc1O)[:, :, 0]
    return error_BcO, grids.map(lambda x_BKO: x_BKO.gather(1, best_B1O))
