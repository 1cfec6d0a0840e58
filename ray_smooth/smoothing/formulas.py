"""Scales in closed form."""

import torch
from torch import Tensor

from ray_smooth.checkpoint.channels import pool
from ray_smooth.plan.site import Ties
from ray_smooth.smoothing.problem import floor, median


def magnitudes(absmax_BC: Tensor, ties: Ties | None) -> Tensor:
    """Each channel's size, pooled over ties. A dead one takes the median, which is harmless."""
    pooled = pool(absmax_BC, ties, "max")
    return floor(torch.where(pooled > 0, pooled, median(pooled)), 0.01)


def by_alpha(activations_BC: Tensor, weights_BC: Tensor, alpha: float) -> Tensor:
    """SmoothQuant's formula: s = a^alpha / w^(1 - alpha)."""
    return activations_BC.pow(alpha) / weights_BC.pow(1 - alpha)


def activations_first(activations_BC: Tensor, multiplier: float, low: float, high: float) -> Tensor:
    """Flatten the activations as far as the clamp allows, whatever it costs the weights."""
    return (activations_BC / (multiplier * activations_BC.amax(-1, keepdim=True))).clamp(low, high)
