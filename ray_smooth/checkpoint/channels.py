"""Spans and ties as tensor operations."""

from typing import Literal

import torch
from torch import Tensor

from ray_smooth.plan.site import Span, Ties


def view_span(tensor: Tensor, axis: int | None, span: Span) -> Tensor:
    """A view whose last two axes are the span's blocks and the channels in each."""
    moved = tensor.view(-1) if axis is None else tensor.movedim(axis, -1)
    return moved[..., span.start : span.end].unfold(-1, span.size, span.stride or span.size)


def as_matrix(tensor: Tensor, axis: int | None, span: Span) -> Tensor:
    """The span's channels as the columns of a matrix."""
    return view_span(tensor, axis, span).reshape(-1, span.width)


def expand(scale: Tensor, ties: Ties | None, width: int) -> Tensor:
    """Repeat each group's scales for its heads, to `width` channels."""
    if ties is None or scale.shape[-1] == width:
        return scale
    groups = scale.unflatten(-1, (ties.groups, 1, ties.head_dim))
    return groups.expand(*groups.shape[:-2], width // scale.shape[-1], -1).flatten(-3)


def pool(values: Tensor, ties: Ties | None, how: Literal["max", "sum"]) -> Tensor:
    """Combine tied channels, to one head a group. Both channels of a RoPE pair get the result."""
    if ties is None:
        return values
    heads = values.unflatten(-1, (ties.groups, -1, ties.head_dim))
    pooled = heads.amax(-2) if how == "max" else heads.sum(-2)
    if ties.rope:
        rotated, rest = pooled[..., : ties.rope.size], pooled[..., ties.rope.size :]
        if ties.rope.neighbours:
            partner = rotated.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        else:
            partner = rotated.roll(ties.rope.size // 2, -1)
        paired = torch.maximum(rotated, partner) if how == "max" else rotated + partner
        pooled = torch.cat([paired, rest], -1)
    return pooled.flatten(-2)
