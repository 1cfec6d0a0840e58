"""Applies sites' scales to tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ray_smooth.checkpoint.channels import expand, view_span
from ray_smooth.checkpoint.weights import Weights, require_finite
from ray_smooth.plan.site import Site, Slice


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


def sites_of(edits: Iterable[Edit]) -> list[Site]:
    """The sites of these edits, without their other sinks. A norm may have hundreds."""
    sites: dict[str, Site] = {}
    sinks: dict[str, dict[Slice, None]] = {}
    for edit in edits:
        sites[edit.site.name] = edit.site
        if not edit.divide:
            sinks.setdefault(edit.site.name, {})[edit.part] = None
    return [replace(site, sinks=tuple(sinks.get(n, site.sinks[:1]))) for n, site in sites.items()]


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
        if part.power != 1:
            scale = scale.pow(part.power)
        scale = scale.view(part.span.blocks, part.span.size)
        channels = view_span(result, part.axis, part.span)
        # Where the scale is 1, adding the offset and taking it off again would change low bits.
        target = channels + part.offset if part.offset else channels
        target.div_(scale) if edit.divide else target.mul_(scale)
        if part.offset:
            channels.copy_(torch.where(scale == 1, channels, target - part.offset))
    return result


class Folds:
    """Sites with their scales: what they do to each tensor, and to each activation."""

    def __init__(
        self, sites: Iterable[Site] = (), scales: Mapping[str, Tensor] | None = None
    ) -> None:
        self.sites: list[Site] = []
        self.edits: dict[str, list[Edit]] = {}
        self.scales: dict[str, Tensor] = {}
        self._powers: dict[str, list[tuple[Site, int]]] = {}  # of the scales that divide a tap
        for site in sites:
            self.add(site, (scales or {})[site.name])

    def add(self, site: Site, scale: Tensor) -> None:
        self.sites.append(site)
        self.scales[site.name] = scale
        for tensor, edits in edits_by_tensor([site]).items():
            self.edits.setdefault(tensor, []).extend(edits)
        for tap in site.divides:
            self._powers.setdefault(tap, []).append((site, 1))
        if site.kind == "logits":
            self._powers.setdefault(site.taps[0], []).append((site, -1))

    def apply(self, name: str, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """The folded tensor, in float32 or wider. If no site touches it, it may be `tensor`."""
        wide = torch.promote_types(dtype, torch.float32)
        if name not in self.edits:
            return tensor.to(torch.promote_types(tensor.dtype, wide)).contiguous()
        return fold(tensor, self.edits[name], self.scales, wide)

    def apply_in_blocks(self, name: str, weights: Weights) -> Iterator[tuple[int, Tensor]]:
        """A folded matrix in its own dtype, in runs of rows, each with the number of its first.

        The values are those of `apply`, rounded. A run stays in the cache, so this is faster.
        """
        shape, dtype, edits = weights.shapes[name], weights.dtypes[name], self.edits[name]
        wide = torch.promote_types(dtype, torch.float32)
        factors = []
        for edit in edits:
            whole = replace(edit, part=replace(edit.part, axis=-1), divide=False)
            ones = torch.ones(shape[edit.part.axis or 0], dtype=wide, device=weights.device)
            factor = fold(ones, [whole], self.scales)
            factors.append((factor if edit.part.axis == -1 else factor[:, None]).expand(shape))
        for first, stored in weights.row_blocks(name):
            require_finite(name, stored)
            block = stored.to(wide)
            for edit, factor in zip(edits, factors, strict=True):
                (block.div_ if edit.divide else block.mul_)(factor[first : first + len(block)])
            yield first, block.to(dtype)

    def factors(self, name: str, axis: int, ones: Tensor) -> Tensor:
        """What a matrix's rows or columns are multiplied by, given a 1 for each."""
        edits = (edit for edit in self.edits.get(name, ()) if edit.part.axis == axis)
        return fold(ones, [replace(e, part=replace(e.part, axis=-1)) for e in edits], self.scales)

    def shrink(self, tap: str, values: Tensor, power: int = 1) -> Tensor:
        """What becomes of an activation's channels, or of their squares."""
        for site, sign in self._powers.get(tap, ()):
            scale = self.scales[site.name].to(values.device)
            values = values / expand(scale, site.ties, values.shape[-1]).pow(sign * power)
        return values
