"""Reads what the search needs about a site, with the earlier sites' scales applied."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import edits_by_tensor, fold, require_finite
from ray_smooth.plan.site import Site, Slice, Tap
from ray_smooth.scales.channels import as_matrix, expand, pool
from ray_smooth.scales.limits import factor_range, least_gain
from ray_smooth.scales.problem import Problem, Rows, first_token_weight
from ray_smooth.stats.rows import Sample
from ray_smooth.stats.table import TapStats


@dataclass(frozen=True)
class Evidence:
    """A model's tensors and what calibration saw, on disk or in memory."""

    taps: Mapping[str, Tap]
    stats: Mapping[str, TapStats]
    rows: Callable[[Tap, int], Sample]
    tensor: Callable[[str], Tensor]
    device: torch.device


class Inputs:
    """Serves one batch of sites, and holds each of its tensors once."""

    def __init__(
        self,
        evidence: Evidence,
        earlier: Sequence[Site],
        scales: Mapping[str, Tensor],
        use_ema: bool,
    ) -> None:
        self._evidence, self._earlier, self._scales, self._use_ema = (
            evidence,
            earlier,
            scales,
            use_ema,
        )
        self._edits = edits_by_tensor(earlier)
        self._tensors: dict[str, Tensor] = {}
        self.dtypes: dict[str, torch.dtype] = {}

    def matrix(self, part: Slice) -> Tensor:
        if part.tensor not in self._tensors:
            stored = self._evidence.tensor(part.tensor)
            require_finite(part.tensor, stored)
            self.dtypes[part.tensor] = stored.dtype
            edits = self._edits.get(part.tensor, ())
            self._tensors[part.tensor] = fold(
                stored.to(self._evidence.device), edits, self._scales
            ).float()
        return as_matrix(self._tensors[part.tensor], part.axis, part.span)

    def vector(self, tap: str, name: str) -> Tensor:
        if name == "magnitude":
            name = "ema" if self._use_ema else "clipped"
        values = torch.from_numpy(np.array(getattr(self._evidence.stats[tap], name)))
        return self._rescaled(tap, values, 2 if name.endswith("square") else 1)

    def sample(self, tap: str, limit: int) -> Sample:
        sample = self._evidence.rows(self._evidence.taps[tap], limit)
        return Sample(self._rescaled(tap, sample.first_RC), self._rescaled(tap, sample.later_RC))

    def problem(self, sites: Sequence[Site], fit: int, probe: int, with_source: bool) -> Problem:
        """`fit` and `probe` are numbers of rows. They overlap only if the sample is too small."""
        taps = [site.taps[0] for site in sites]
        stats = self._evidence.stats[taps[0]]
        samples = [self.sample(tap, fit + probe) for tap in taps]
        first_BRC = torch.stack([sample.first_RC for sample in samples])
        later_BRC = torch.stack([sample.later_RC for sample in samples])
        weights_BOC = torch.stack(
            [torch.cat([self.matrix(p) for p in scored(site)]) for site in sites]
        )
        absmax, magnitude, later_absmax, later_square = (
            torch.stack([self.vector(tap, name) for tap in taps])
            for name in ("absmax", "magnitude", "later_absmax", "later_mean_square")
        )
        first_square = first_BRC.square().sum(1) / max(first_BRC.shape[1], 1)
        columns_BC = weights_BOC.square().sum(1)
        first_B = first_token_weight(
            (first_square * columns_BC).sum(-1),
            (later_square * columns_BC).sum(-1),
            natural=stats.sequences / max(stats.tokens - stats.sequences, 1),
            feeds_attention=sites[0].applier == "ln_to_qkv",
        )

        def rows(chosen_BRC: Tensor) -> Rows:
            parts = (first_BRC, first_B), (chosen_BRC, torch.ones_like(first_B))
            shares = [(w[:, None] / max(x.shape[1], 1)).expand(x.shape[:2]) for x, w in parts]
            return Rows(torch.cat([first_BRC, chosen_BRC], 1), torch.cat(shares, 1))

        problem = Problem(
            fit=rows(later_BRC[:, :fit]),
            probe=rows(later_BRC[:, -probe:]),
            absmax_BC=absmax,
            magnitude_BC=magnitude,
            later_absmax_BC=later_absmax,
            mean_square_BC=later_square + first_B[:, None] * first_square,
            tokens_B=torch.full_like(first_B, stats.tokens),
            weights_BOC=weights_BOC,
            source_BCI=None,
            ties=sites[0].ties,
        )
        if with_source and not sites[0].from_norm:
            return replace(
                problem, source_BCI=torch.stack([self.matrix(s.sources[0]).T for s in sites])
            )
        return problem

    def source_shares(self, site: Site) -> Tensor:
        """Each source row's absmax over that of its whole tensor, which may be a fused one."""
        part = site.sources[0]
        rows_C = pool(self.matrix(part).abs().amax(0), site.ties, "max")
        return rows_C / self._tensors[part.tensor].abs().max()

    def limits(self, site: Site) -> tuple[Tensor, Tensor]:
        """The lowest and the highest scale that the site's tensors and activations can take."""
        divided: list[tuple[Tensor, Tensor]] = []
        multiplied: list[tuple[Tensor, Tensor]] = []
        for part in site.slices:
            matrix = self.matrix(part)
            size_C = (matrix + part.offset if part.offset else matrix).abs().amax(0)
            smallest = part.offset * least_gain(self.dtypes[part.tensor], snapped=not site.ties)
            low, high = factor_range(size_C, self.dtypes[part.tensor], smallest)
            if part.tensor.endswith(".bias"):
                low = torch.zeros_like(low)  # it matters only beside its weights, so it may flush
            (divided if part in site.sources else multiplied).append((low, high))
        dtype = self.dtypes[site.sinks[0].tensor]
        for tap, ranges in zip(reversed(site.taps), (divided, multiplied), strict=False):
            ranges.append(factor_range(self.vector(tap, "absmax"), dtype))
        ranges = multiplied + [(1 / high, 1 / low) for low, high in divided]
        low = torch.stack([pool(low, site.ties, "max") for low, _ in ranges]).amax(0)
        high = torch.stack([-pool(-high, site.ties, "max") for _, high in ranges]).amin(0)
        return low, high

    def _rescaled(self, tap: str, values: Tensor, power: int = 1) -> Tensor:
        values = values.to(self._evidence.device).float()
        for site in self._earlier:
            if site.taps == (tap,):
                values = values / expand(self._scales[site.name], site.ties, values.shape[-1]).pow(
                    power
                )
        return values


def scored(site: Site) -> list[Slice]:
    return [part for part in site.sinks if part.scored] or list(site.sinks)
