"""Estimates H from sampled rows, and adds to its diagonal as far as the sample may mislead."""

import torch
from torch import Tensor

from ray_smooth.smoothing.problem import Rows
from ray_smooth.utils.gram import gram

_LEAST, _BY_WIDTH = 0.4, 0.5
_STEADY = 0.02  # of the usual damping, for what all first tokens have in common
_LEAST_SIZE = 1e-18  # float32 loses the square of a smaller one


def hessian(rows: Rows, energy_BC: Tensor, firsts: int = 0) -> tuple[Tensor, Tensor]:
    """The damped H, as its correlations and its diagonal. The rows start with so many first tokens.

    `energy_BC` is the diagonal before damping, which more tokens than these rows may have given.
    """
    first_BR, later_BR = rows.weights_BR[:, :firsts], rows.weights_BR[:, firsts:]
    # Rows of uneven weights say as much as this many of equal ones.
    count_B1 = (later_BR.sum(1, True).square() / later_BR.square().sum(1, True)).nan_to_num(1)
    x_BRC = rows.values_BRC * rows.weights_BR.sqrt()[..., None]
    h_BCC = gram(x_BRC)
    size_B1C = h_BCC.diagonal(dim1=1, dim2=2).sqrt().clamp(min=_LEAST_SIZE)[:, None]
    steady_BC = _common_energy(x_BRC[:, :firsts] / size_B1C, (first_BR > 0).sum(1, True))
    damping_BC = (_LEAST + _BY_WIDTH * x_BRC.shape[2] / count_B1) * (1 - (1 - _STEADY) * steady_BC)
    return damped(h_BCC.div_(size_B1C).div_(size_B1C.mT), energy_BC, damping_BC)


def damped(correlation_BCC: Tensor, energy_BC: Tensor, share_BC: Tensor) -> tuple[Tensor, Tensor]:
    """The correlations and the diagonal of a matrix, once that has grown by these shares.

    It overwrites the correlations.
    """
    root_BC = (1 + share_BC).rsqrt()
    correlation_BCC.mul_(root_BC[:, None]).mul_(root_BC[..., None])
    correlation_BCC.diagonal(dim1=1, dim2=2).fill_(1)
    return correlation_BCC, energy_BC * (1 + share_BC)


def _common_energy(x_BRC: Tensor, count_B1: Tensor) -> Tensor:
    """n times the mean product of two different rows: the part of Σ x² that any such row shares."""
    pairs_BC = x_BRC.sum(1).square() - x_BRC.square().sum(1)
    return torch.clamp(pairs_BC / (count_B1 - 1).clamp(min=1), 0, 1)
