"""Turns one layer's inputs and gradients into weighed rows and covariances."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ray_smooth.plan.sizes import keeps_covariance
from ray_smooth.stats.gradients import Weighed
from ray_smooth.utils.gram import gram

ROW_DTYPE = torch.bfloat16

_MOST_WEIGHT = 30.0  # times the mean
_MOST_IN_COVARIANCE = 16.0  # times the median


class CostedRows:
    """A tap's rows, each with its token's |g|²."""

    def __init__(self) -> None:
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, x_RC: Tensor, cost_R: Tensor, is_first_R: Tensor) -> None:
        self._parts.append((x_RC.to(ROW_DTYPE).cpu(), cost_R.cpu(), is_first_R.cpu()))

    def joined(self) -> list[Tensor]:
        return [torch.cat(some) for some in zip(*self._parts, strict=True)]


def weighed(x_RC: Tensor, cost_R: Tensor, is_first_R: Tensor, most: int | None = None) -> Weighed:
    """A later token weighs √min(r, 30), where r is its cost over their mean. A first one weighs the
    mean r of the first ones. Of more than `most` later rows, it keeps that many at random.
    """
    later_R = (~is_first_R).nonzero()[:, 0]
    later_R = later_R[torch.randperm(len(later_R), generator=torch.Generator().manual_seed(0))]
    mean = cost_R[later_R].mean()
    ratio_R = cost_R / mean if mean > 0 else torch.ones_like(cost_R)
    weight_R = ratio_R[later_R[:most]].clamp(1e-6, _MOST_WEIGHT).sqrt()
    unit, kept = (weight_R.mean(), len(weight_R) / len(later_R)) if len(later_R) else (1, 1)
    first_R = (kept * ratio_R[is_first_R].mean() / unit).repeat(int(is_first_R.sum()))
    return Weighed(x_RC[is_first_R], x_RC[later_R[:most]], first_R, weight_R / unit)


def costs(g_TC: Tensor) -> Tensor:
    """Each token's |g|²."""
    return g_TC.norm(dim=1).square()


def capped(g_TC: Tensor, cost_T: Tensor, is_later_T: Tensor) -> Tensor:
    """A few tokens have gradients so large that they would be all of a sum, so those shrink.

    It overwrites the gradients.
    """
    counted_T = is_later_T & (cost_T > 0)  # a picture's tokens have none in the last layer
    median = cost_T.masked_fill(~counted_T, torch.nan).nanmedian().nan_to_num(0)
    share_T = (_MOST_IN_COVARIANCE * median / cost_T).nan_to_num(0).clamp(max=1)
    return g_TC.mul_(share_T.sqrt()[:, None])


class Covariance:
    """G for some matrices' outputs, side by side."""

    def __init__(self) -> None:
        self._sum: Tensor | None = None

    def add(self, g_TO: Tensor, inputs: int) -> None:
        """It may overwrite the gradients."""
        is_whole = keeps_covariance(g_TO.shape[1], inputs)
        own = gram(g_TO) if is_whole else g_TO.square_().sum(0)
        self._sum = own if self._sum is None else self._sum.add_(own)

    def tensors(self, name: str, widths: Mapping[str, int]) -> dict[str, Tensor]:
        """`widths` has the outputs of each matrix, by its tensor."""
        assert self._sum is not None
        total, found, start = self._sum, {}, 0
        if total.dim() == 2:
            found[f"{name}/covariance"], total = total.to(ROW_DTYPE).cpu(), total.diagonal()
        for tensor, width in widths.items():
            found[f"{tensor}/span"] = torch.tensor([start, start + width])
            found[f"{tensor}/diagonal"] = total[start : (start := start + width)].cpu().clone()
        return found


def by_expert(rows: Sequence[Tensor], experts_R: Tensor, count: int, most: int) -> list[Weighed]:
    places = experts_R.argsort(stable=True).split(experts_R.bincount(minlength=count).tolist())
    return [weighed(rows[0][own], rows[1][own], rows[2][own], most) for own in places]
