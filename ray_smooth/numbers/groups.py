"""Cuts rows into the groups that share a step."""

import torch
from torch import Tensor


def grouped(values: Tensor, size: int | None) -> Tensor:
    """Split the last axis into groups of `size`, or one group. Zeros fill a ragged last group."""
    if size is None or size >= values.shape[-1]:
        return values.unsqueeze(-2)
    if missing := -values.shape[-1] % size:
        values = torch.nn.functional.pad(values, (0, missing))
    return values.unflatten(-1, (-1, size))


def ungrouped(values: Tensor, width: int) -> Tensor:
    return values.flatten(-2)[..., :width]


def absmax(values: Tensor, axis: int) -> Tensor:
    """The largest magnitude along an axis, without the copy that `abs` would make."""
    return torch.maximum(values.amax(axis), -values.amin(axis))
