"""Reads what the search needs about a site, with the earlier sites' scales applied."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ray_smooth.checkpoint.channels import as_matrix, pool
from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.weights import require_finite
from ray_smooth.numbers.groups import absmax
from ray_smooth.plan.site import Site, Slice
from ray_smooth.plan.sizes import SAMPLED_SINK_ROWS
from ray_smooth.plan.stacked import Shapes
from ray_smooth.smoothing.activations import SearchData, TapReader
from ray_smooth.smoothing.limits import factor_range, least_gain, within_range
from ray_smooth.smoothing.problem import Problem, floor

_QKV_SHARES = 0.5, 0.5, 1.0  # of the loss, in a layer with experts


class SiteReader(TapReader):
    """Serves one batch of sites. It reads each tensor once, and keeps no expert's."""

    def __init__(self, data: SearchData, shapes: Shapes, earlier: Folds, use_ema: bool) -> None:
        super().__init__(data, earlier, use_ema)
        self._shapes = shapes
        self._tensors: dict[str, Tensor] = {}
        self._sizes: dict[Slice, Tensor] = {}
        self.dtypes: dict[str, torch.dtype] = {}

    def _tensor(self, part: Slice) -> Tensor:
        tensor = self._tensors.get(part.tensor)
        if tensor is None:
            stored = self._data.tensor(part.tensor)
            require_finite(part.tensor, stored)
            self.dtypes[part.tensor] = stored.dtype
            tensor = self._earlier.apply(part.tensor, stored.to(self._data.device)).float()
            if part.share == 1:
                self._tensors[part.tensor] = tensor
        return tensor

    def matrix(self, part: Slice) -> Tensor:
        matrix = as_matrix(self._tensor(part), part.axis, part.span)
        if part not in self._sizes:
            self._sizes[part] = absmax(matrix + part.offset if part.offset else matrix, 0)
        return matrix

    def sizes(self, part: Slice) -> Tensor:
        """Each channel's largest weight."""
        if part not in self._sizes:
            self.matrix(part)
        return self._sizes[part]

    def sink_sizes(self, site: Site) -> Tensor:
        return torch.stack([self.sizes(part) for part in scored(site)]).amax(0)

    def problem(self, sites: Sequence[Site], fit: int, probe: int, with_source: bool) -> Problem:
        """Gather what the solver and the loss need about a batch of sites.

        `fit` and `probe` are numbers of rows. They overlap only if the sample is too small.
        """
        taps = [site.taps[0] for site in sites]
        weights_BOC = _stacked([self._sinks(site, by_row=not with_source) for site in sites])
        columns_BC = weights_BOC.square().sum(1)
        seen = self.activations(taps, sites[0].kind, columns_BC, fit + probe)
        largest, magnitude, later_absmax = (
            self.vectors(taps, name) for name in ("absmax", "magnitude", "later_absmax")
        )
        source_BCI = None
        # The loss has no term for a source that takes only a root of the scale.
        if with_source and not sites[0].from_norm and sites[0].sources[0].power == 1:
            source_BCI = _stacked([self.matrix(site.sources[0]).T for site in sites])
        return Problem(
            fit=seen.rows(slice(fit)),
            probe=seen.rows(slice(-probe, None)),
            absmax_BC=largest,
            magnitude_BC=magnitude,
            later_absmax_BC=later_absmax,
            mean_square_BC=seen.mean_square_BC,
            tokens_B=self.counts(taps, "tokens").clamp(min=1),
            weights_BOC=weights_BOC,
            columns_BC=columns_BC,
            input_costs_BC=self._input_costs(taps),
            source_BCI=source_BCI,
            ties=sites[0].ties,
        )

    def _input_costs(self, taps: Sequence[str]) -> Tensor | None:
        if not (gradients := self._data.gradients):
            return None
        found = [gradients.input_costs(self._data.taps[tap], self._earlier) for tap in taps]
        known = [cost_C for cost_C in found if cost_C is not None]
        return torch.stack(known) if len(known) == len(taps) else None

    def _sinks(self, site: Site, by_row: bool) -> Tensor:
        """The scored sinks, stacked. Experts give a sample of rows, by their share of tokens."""
        parts = scored(site)
        if site.kind != "experts":
            matrices = [self.matrix(part) for part in parts]
            if by_row and (weighed := self._by_importance(site, matrices)):
                matrices = weighed
            elif by_row and site.layer.experts and site.kind == "attention" and len(parts) == 3:
                # Their sizes say little of what their errors cost, and no row's rounding changes.
                energy_C = self.vectors(site.taps, "later_mean_square")[0]
                matrices = [
                    w_OC * (share / (w_OC.square() @ energy_C).sum()).sqrt().nan_to_num(1, 1)
                    for w_OC, share in zip(matrices, _QKV_SHARES, strict=True)
                ]
            return torch.cat(matrices) if len(matrices) > 1 else matrices[0]
        stride = sum(self._outputs(p) * p.share for p in parts) / SAMPLED_SINK_ROWS
        strides = [max(round(stride / part.share), 1) for part in parts]
        return torch.cat(
            [
                self.matrix(part)[i % strides[i] :: strides[i]].clone()
                for i, part in enumerate(parts)
            ]
        )

    def _by_importance(self, site: Site, matrices: Sequence[Tensor]) -> list[Tensor]:
        """Each row times the root of what its errors cost, if the backward walk has found that."""
        if not (gradients := self._data.gradients):
            return []
        routed = site.expert is not None
        found = (gradients.diagonal(site.layer, p, routed, self._earlier) for p in scored(site))
        costs = [cost_O for cost_O in found if cost_O is not None]
        if len(costs) < len(matrices):
            return []
        cost_O = floor(torch.cat(costs)[None], 0.01)[0]
        roots = (cost_O / cost_O.mean()).sqrt().split([len(own) for own in costs])
        return [w_OC * root_O[:, None] for w_OC, root_O in zip(matrices, roots, strict=True)]

    def _outputs(self, sink: Slice) -> int:
        return math.prod(self._shapes[sink.tensor]) // sink.span.width

    def source_shares(self, site: Site) -> Tensor:
        """Each source row's absmax over that of its whole tensor, which may be a fused one."""
        part = site.sources[0]
        rows_C = pool(self.sizes(part), site.ties, "max")
        return rows_C / self._tensor(part).abs().max()

    def limits(self, sites: Sequence[Site]) -> tuple[Tensor, Tensor]:
        """The lowest and the highest scales that the sites' tensors and activations can take."""
        divided: list[tuple[Tensor, Tensor]] = []
        multiplied: list[tuple[Tensor, Tensor]] = []
        site = sites[0]
        for index, parts in enumerate(zip(*(other.slices for other in sites), strict=True)):
            size_BC, part = torch.stack([self.sizes(part) for part in parts]), parts[0]
            for dtype in {self.dtypes[other.tensor] for other in parts}:
                smallest = part.offset * least_gain(dtype, snapped=not site.ties)
                low, high = factor_range(size_BC, dtype, smallest)
                if part.is_bias:
                    low = torch.zeros_like(low)  # it matters only beside its weights: it may flush
                (divided if index < len(site.sources) else multiplied).append((low, high))
        dtype = self.dtypes[site.sinks[0].tensor]
        if dtype == torch.float16 and all(s.source_tap in self._data.stats for s in sites):
            # No tap sees this output. In a gated MLP it can be far larger than what down reads.
            bound_BC = torch.stack([self._output_bound(site) for site in sites])
            divided.append(within_range(bound_BC, dtype))
        if (power := site.sources[0].power) != 1:
            divided = [(low ** (1 / power), high ** (1 / power)) for low, high in divided]
        for side, ranges in zip(
            reversed(range(len(site.taps))), (divided, multiplied), strict=False
        ):
            ranges.append(
                factor_range(self.vectors([s.taps[side] for s in sites], "absmax"), dtype)
            )
        ranges = multiplied + [(1 / high, 1 / low) for low, high in divided]
        low = torch.stack([pool(low, site.ties, "max") for low, _ in ranges]).amax(0)
        high = torch.stack([-pool(-high, site.ties, "max") for _, high in ranges]).amin(0)
        return low, high

    def _output_bound(self, site: Site) -> Tensor:
        """The most that each output of a linear source can reach: |W| · absmax(x) + |b|."""
        assert site.source_tap
        weight, *bias = (self.matrix(part).abs() for part in site.sources)
        return self.vectors([site.source_tap], "absmax")[0] @ weight + sum(b[0] for b in bias)


def scored(site: Site) -> list[Slice]:
    return [part for part in site.sinks if part.scored] or list(site.sinks)


def _stacked(matrices: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(matrices)) if len(matrices) > 1 else matrices[0].contiguous()[None]
