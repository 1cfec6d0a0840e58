"""Applies sites' scales to tensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ray_smooth.errors import SmoothError
from ray_smooth.plan.site import Site, Slice
from ray_smooth.scales.channels import expand, view_span


@dataclass(frozen=True)
class Edit:
    """One site's effect on one slice."""

    site: Site
    part: Slice
    divide: bool


def edits_by_tensor(sites: Iterable[Site]) -> dict[str, list[Edit]]:
    edits: dict[str, list[Edit]] = {}
    for site in sites:
        for parts, divide in ((site.sources, True), (site.sinks, False)):
            for part in parts:
                edits.setdefault(part.tensor, []).append(Edit(site, part, divide))
    return edits


def fold(
    tensor: Tensor,
    edits: Sequence[Edit],
    scales: Mapping[str, Tensor],
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """A copy of the tensor with all its edits, not yet rounded to the stored dtype."""
    result = tensor.to(
        torch.promote_types(tensor.dtype, dtype), copy=True, memory_format=torch.contiguous_format
    )
    for edit in edits:
        part = edit.part
        scale = expand(scales[edit.site.name].to(result), edit.site.ties, part.span.width)
        scale = scale.view(part.span.blocks, part.span.size)
        channels = view_span(result, part.axis, part.span)
        # Where the scale is 1, adding the offset and taking it off again would change low bits.
        target = channels + part.offset if part.offset else channels
        target.div_(scale) if edit.divide else target.mul_(scale)
        if part.offset:
            channels.copy_(torch.where(scale == 1, channels, target - part.offset))
    return result


def require_finite(name: str, tensor: Tensor) -> None:
    if not all_finite(tensor):
        raise SmoothError(f"The tensor {name} holds a NaN or an infinity, so the model is damaged.")


def all_finite(tensor: Tensor) -> bool:
    # One pass and no temporary: a NaN or an infinity always reaches one of the extremes.
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())
