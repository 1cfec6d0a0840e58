"""Reads what the search needs about a site, with the earlier sites' scales applied."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.weights import require_finite
from ray_smooth.plan.site import Layer, Site, Slice, Tap
from ray_smooth.plan.sizes import SAMPLED_SINK_ROWS
from ray_smooth.plan.stacked import Shapes
from ray_smooth.scales.channels import absmax, as_matrix, pool
from ray_smooth.scales.limits import factor_range, least_gain, within_range
from ray_smooth.scales.problem import Problem, Rows, first_token_weight
from ray_smooth.stats.rows import Sample
from ray_smooth.stats.table import TapStats

# The weight of all first tokens, if all later ones count 1. Every later token attends to the first.
_ATTENDED, _ROUTED, _SPIKING = 0.25, 0.5, 4.0
_SPIKE = 4.0  # times the later tokens' largest value
_QKV_SHARES = 0.5, 0.5, 1.0  # of the loss, in a layer with experts
_HIDDEN = ("down", "experts")


@dataclass(frozen=True)
class SearchData:
    """A model's tensors and what calibration saw, on disk or in memory."""

    taps: Mapping[str, Tap]
    stats: Mapping[str, TapStats]
    rows: Callable[[Tap, int], Sample]
    tensor: Callable[[str], Tensor]
    device: torch.device


class SiteReader:
    """Serves one batch of sites. It reads each tensor once, and keeps no expert's."""

    def __init__(self, data: SearchData, shapes: Shapes, earlier: Folds, use_ema: bool) -> None:
        self._data, self._shapes, self._earlier = data, shapes, earlier
        self._use_ema = use_ema
        self._tensors: dict[str, Tensor] = {}
        self._sizes: dict[Slice, Tensor] = {}
        self.dtypes: dict[str, torch.dtype] = {}

    def matrix(self, part: Slice) -> Tensor:
        tensor = self._tensors.get(part.tensor)
        if tensor is None:
            stored = self._data.tensor(part.tensor)
            require_finite(part.tensor, stored)
            self.dtypes[part.tensor] = stored.dtype
            tensor = self._earlier.apply(part.tensor, stored.to(self._data.device)).float()
            if part.share == 1 or part.axis == -2:
                self._tensors[part.tensor] = tensor
        matrix = as_matrix(tensor, part.axis, part.span)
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

    def vectors(self, taps: Sequence[str], name: str) -> Tensor:
        if name == "magnitude":
            name = "ema" if self._use_ema else "clipped"
        values_BC = np.stack([getattr(self._data.stats[tap], name) for tap in taps])
        rows = torch.from_numpy(values_BC).to(self._data.device)
        power = 2 if name.endswith("square") else 1
        return torch.stack(
            [self._earlier.shrink(*pair, power) for pair in zip(taps, rows, strict=True)]
        )

    def counts(self, taps: Sequence[str], name: str) -> Tensor:
        counts = [float(getattr(self._data.stats[tap], name)) for tap in taps]
        return torch.tensor(counts, dtype=torch.float32, device=self._data.device)

    def sample(self, tap: str, limit: int) -> Sample:
        sample = self._data.rows(self._data.taps[tap], limit)
        parts = (x.to(self._data.device).float() for x in (sample.first_RC, sample.later_RC))
        return Sample(*(self._earlier.shrink(tap, x) for x in parts))

    def problem(self, sites: Sequence[Site], fit: int, probe: int, with_source: bool) -> Problem:
        """Gather what the solver and the loss need about a batch of sites.

        `fit` and `probe` are numbers of rows. They overlap only if the sample is too small.
        """
        taps = [site.taps[0] for site in sites]
        samples = [self.sample(tap, fit + probe) for tap in taps]
        first = _averaged([sample.first_RC for sample in samples])
        weights_BOC = _stacked([self._sinks(site, by_row=not with_source) for site in sites])
        largest, magnitude, later_absmax, later_square = (
            self.vectors(taps, name)
            for name in ("absmax", "magnitude", "later_absmax", "later_mean_square")
        )
        tokens_B, sequences_B = (self.counts(taps, name) for name in ("tokens", "sequences"))
        first_square = (first.weights_BR[..., None] * first.values_BRC.square()).sum(1)
        columns_BC = weights_BOC.square().sum(1)
        first_B = first_token_weight(
            (first_square * columns_BC).sum(-1),
            (later_square * columns_BC).sum(-1),
            natural=sequences_B / (tokens_B - sequences_B).clamp(min=1),
        )
        if sites[0].kind == "attention":
            first_B = first_B.new_tensor([_ROUTED if s.layer.experts else _ATTENDED for s in sites])
        elif sites[0].kind == "experts":
            weights = [_SPIKING if self._spikes(site.layer) else _ATTENDED for site in sites]
            first_B = first_B.new_tensor(weights)

        def rows(chosen: slice) -> Rows:
            later = _averaged([sample.later_RC[chosen] for sample in samples])
            return Rows(
                torch.cat([first.values_BRC, later.values_BRC], 1),
                torch.cat([first.weights_BR * first_B[:, None], later.weights_BR], 1),
            )

        source_BCI = None
        if with_source and not sites[0].from_norm:
            source_BCI = _stacked([self.matrix(site.sources[0]).T for site in sites])
        return Problem(
            fit=rows(slice(fit)),
            probe=rows(slice(-probe, None)),
            absmax_BC=largest,
            magnitude_BC=magnitude,
            later_absmax_BC=later_absmax,
            mean_square_BC=later_square + first_B[:, None] * first_square,
            tokens_B=tokens_B.clamp(min=1),
            weights_BOC=weights_BOC,
            columns_BC=columns_BC,
            source_BCI=source_BCI,
            ties=sites[0].ties,
        )

    def _spikes(self, layer: Layer) -> bool:
        """Whether this layer's experts give first tokens the huge values that mark them later."""
        data = self._data
        taps = [t for t in data.taps.values() if t.layer == layer and t.group in _HIDDEN]
        largest, later = (
            max((getattr(data.stats[tap.name], name).max() for tap in taps), default=0)
            for name in ("absmax", "later_absmax")
        )
        return bool(largest > _SPIKE * later)

    def _sinks(self, site: Site, by_row: bool) -> Tensor:
        """The scored sinks, stacked. Experts give a sample of rows, by their share of tokens."""
        parts = scored(site)
        if site.kind != "experts":
            matrices = [self.matrix(part) for part in parts]
            if by_row and site.layer.experts and site.kind == "attention" and len(parts) == 3:
                # Their sizes say little of what their errors cost, and no row's rounding changes.
                energy_C = self.vectors(site.taps, "later_mean_square")[0]
                matrices = [
                    w_OC * (share / (w_OC.square() @ energy_C).sum()).sqrt().nan_to_num(1, 1)
                    for w_OC, share in zip(matrices, _QKV_SHARES, strict=True)
                ]
            return torch.cat(matrices) if len(matrices) > 1 else matrices[0]
        stride = sum(self._shapes[p.tensor][0] * p.share for p in parts) / SAMPLED_SINK_ROWS
        strides = [max(round(stride / part.share), 1) for part in parts]
        return torch.cat(
            [
                self.matrix(part)[i % strides[i] :: strides[i]].clone()
                for i, part in enumerate(parts)
            ]
        )

    def source_shares(self, site: Site) -> Tensor:
        """Each source row's absmax over that of its whole tensor, which may be a fused one."""
        part = site.sources[0]
        rows_C = pool(self.sizes(part), site.ties, "max")
        return rows_C / self._tensors[part.tensor].abs().max()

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


def taps_read(sites: Sequence[Site], observed: Mapping[str, Tap]) -> dict[str, Tap]:
    """The taps whose statistics a search of these sites reads."""
    names = {name for site in sites for name in (*site.taps, site.source_tap)}
    routed = {site.layer.name for site in sites if site.kind == "experts"}  # see `_spikes`
    return {
        name: tap
        for name, tap in observed.items()
        if name in names or (tap.group in _HIDDEN and tap.layer.name in routed)
    }


def scored(site: Site) -> list[Slice]:
    return [part for part in site.sinks if part.scored] or list(site.sinks)


def _stacked(matrices: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(matrices)) if len(matrices) > 1 else matrices[0].contiguous()[None]


def _averaged(samples: Sequence[Tensor]) -> Rows:
    """Each site's rows count 1 together. Rows of no weight fill up the smaller samples."""
    values_BRC = pad_sequence(list(samples), batch_first=True)
    counts_B1 = torch.tensor([len(rows) for rows in samples], device=values_BRC.device)[:, None]
    real_BR = torch.arange(values_BRC.shape[1], device=values_BRC.device) < counts_B1
    return Rows(values_BRC, real_BR.float() / counts_B1.clamp(min=1))
