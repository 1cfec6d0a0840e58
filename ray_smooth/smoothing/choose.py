"""Tries each site's candidates and keeps the best."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.numbers.quantizers import Scheme
from ray_smooth.plan.policy import PlannedSite
from ray_smooth.plan.site import Layer, Site
from ray_smooth.plan.sizes import SEARCHED_ELEMENTS
from ray_smooth.plan.stacked import Shapes
from ray_smooth.settings.schema import Search
from ray_smooth.smoothing import aligning, formulas, limits
from ray_smooth.smoothing.activations import SearchData
from ray_smooth.smoothing.batches import batches
from ray_smooth.smoothing.inputs import SiteReader
from ray_smooth.smoothing.losses import Loss, logit_loss, output_loss
from ray_smooth.smoothing.results import LEVEL, NONE, Candidate, SiteResult
from ray_smooth.smoothing.solver import solve
from ray_smooth.utils.devices import kind_of
from ray_smooth.utils.pulse import step_done

_FIT_ROWS, _PROBE_ROWS, _ALL_ROWS = 512, 256, 1 << 30
_WEIGHED_FIT_ROWS = 1792  # of which a few count for most
_DEFAULT_ALPHA = 0.5
# Powers, since the solver's optimum fits the text too well.
_INT8_SHRINK, _SHRINK, _EXPERT_SHRINK = 0.9, 0.8, 0.5


@dataclass(frozen=True)
class _Proposal:
    name: str
    parameter: float | None
    scale: Tensor
    offset: Tensor | None = None  # to which it is to be aligned


@dataclass(frozen=True)
class _SharedRange:
    """The one static range that vLLM keeps for a layer's experts, before and after smoothing."""

    before: float
    after: float


@torch.no_grad()
def search_sites(
    applied: Sequence[PlannedSite],
    data: SearchData,
    shapes: Shapes,
    search: Search,
    schemes: Mapping[str, Scheme],
) -> list[SiteResult]:
    """Search whole layers, each site for its scheme.

    A site sees the weights as the earlier sites left them.
    """
    earlier, results = Folds(), {}
    budget = SEARCHED_ELEMENTS[kind_of(data.device)]
    ranges = _expert_ranges([one for one in applied if schemes[one.site.name].static], data)
    for batch in batches(applied, data.taps, shapes, schemes, budget):
        scheme = schemes[batch[0].site.name]
        reader = SiteReader(data, shapes, earlier, search.use_ema)
        shared = ranges.get(batch[0].site.layer) if batch[0].site.expert is not None else None
        for planned, result in zip(
            batch, _search_batch(batch, reader, search, scheme, shared), strict=True
        ):
            results[result.site] = result
            earlier.add(planned.site, torch.from_numpy(result.scale).to(data.device))
        step_done()
    return [results[planned.site.name] for planned in applied]


def _expert_ranges(applied: Sequence[PlannedSite], data: SearchData) -> dict[Layer, _SharedRange]:
    ranges: dict[Layer, list[float]] = {}
    for site in (planned.site for planned in applied if planned.site.expert is not None):
        if largest := float(data.stats[site.taps[0]].absmax.max()):
            ranges.setdefault(site.layer, []).append(largest)
    return {
        layer: _SharedRange(max(some), float(np.median(some))) for layer, some in ranges.items()
    }


def _search_batch(
    batch: Sequence[PlannedSite],
    reader: SiteReader,
    search: Search,
    scheme: Scheme,
    shared: _SharedRange | None,
) -> list[SiteResult]:
    sites, pinned = [planned.site for planned in batch], batch[0].alpha
    if pinned is None and search.mode == "fixed":
        pinned = _DEFAULT_ALPHA
    propose = _for_logits if sites[0].kind == "logits" else _for_outputs
    proposals, loss = propose(sites, reader, search, scheme, pinned)
    ones = torch.ones_like(proposals[0].scale)
    if shared and pinned is None:
        proposals.append(_Proposal(LEVEL, None, ones))
    scales_KBC = torch.stack([ones, *_allowed(proposals, sites, reader, search, scheme, shared)])
    proposals.insert(0, _Proposal(NONE, None, ones))

    ranges = [shared.before, *[shared.after] * len(proposals)] if shared else [0.0] * len(proposals)
    losses_KB = torch.stack([loss(*pair) for pair in zip(scales_KBC, ranges, strict=False)])
    # A tie goes to no smoothing. An expert that kept its own range would spoil the shared one.
    first = int(shared is not None)
    best_B = losses_KB[first:].nan_to_num(torch.inf).argmin(0) + first
    if pinned is not None:
        best_B = torch.ones_like(best_B)
    tokens_B = reader.counts([site.taps[-1] for site in sites], "tokens")
    best_B = best_B.masked_fill(tokens_B == 0, 0)
    chosen = scales_KBC.take_along_dim(best_B[None, :, None], 0)[0]
    chosen = torch.stack([_snapped(*pair, reader) for pair in zip(sites, chosen, strict=True)])

    results = []
    for site, scale, losses, best in zip(
        sites, chosen.cpu().numpy(), losses_KB.T.tolist(), best_B.tolist(), strict=True
    ):
        tried = [Candidate(p.name, p.parameter, x) for p, x in zip(proposals, losses, strict=True)]
        aligned = proposals[best].offset is not None
        results.append(
            SiteResult(site.name, site.applier, scale.copy(), tuple(tried), best, aligned)
        )
    return results


def _allowed(
    proposals: Sequence[_Proposal],
    sites: Sequence[Site],
    reader: SiteReader,
    search: Search,
    scheme: Scheme,
    shared: _SharedRange | None,
) -> Tensor:
    """The proposals with their common factor chosen, within what the tensors can hold."""
    site, taps, exact = sites[0], [site.taps[-1] for site in sites], search.power_of_two
    scales_KBC = torch.stack([proposal.scale for proposal in proposals])
    trust_B1 = limits.trust(reader.counts(taps, "tokens"))
    if site.expert is not None:
        scales_KBC = scales_KBC.pow(trust_B1)
    scales_KBC = limits.settle(scales_KBC, exact)
    if shared:
        factor = limits.keep_range(scales_KBC, reader.vectors(taps, "absmax") / shared.after, exact)
        # An expert with few tokens has not shown its range, so it is hardly stretched.
        scales_KBC *= torch.maximum(factor, factor.pow(trust_B1))
    elif scheme.weights.rows is None and not site.from_norm and site.kind != "logits":
        # A fused neighbour shares the source's step, which must not grow.
        shares_BC = torch.stack([reader.source_shares(site) for site in sites])
        scales_KBC *= limits.keep_range(scales_KBC, shares_BC, exact)
    if (offset_BC := proposals[0].offset) is not None:
        scales_KBC = aligning.aligned(scales_KBC, offset_BC)
    # It is the source's part of the scale that has to be a power of two.
    power = site.sources[0].power
    low_BC, high_BC = (x.pow(power) for x in reader.limits(sites))
    return limits.bound(scales_KBC.pow(power), low_BC, high_BC, exact).pow(1 / power)


def _for_outputs(
    sites: Sequence[Site], reader: SiteReader, search: Search, scheme: Scheme, pinned: float | None
) -> tuple[list[_Proposal], Loss]:
    solving = pinned is None and search.mode == "solve" and scheme.solvable
    probe = _PROBE_ROWS if solving or pinned is not None else _ALL_ROWS
    fit = _WEIGHED_FIT_ROWS if reader.is_weighed else _FIT_ROWS
    problem = reader.problem(sites, fit if solving else 0, probe, scheme.weights.rows != 1)
    activations = formulas.magnitudes(problem.magnitude_BC, problem.ties)
    if solving:
        inputs = scheme.activations
        shrink = _INT8_SHRINK if inputs and inputs.levels.integer else _SHRINK
        shrink = shrink if sites[0].expert is None else _EXPERT_SHRINK
        proposals = [_Proposal(n, None, s) for n, s in solve(problem, scheme, shrink).items()]
    elif pinned is None and search.mode == "act_first":
        clamp = search.clamp_min, search.clamp_max
        proposals = _along(
            "act_first", _grid(search), lambda m: formulas.activations_first(activations, m, *clamp)
        )
    else:
        sizes_BC = torch.stack([reader.sink_sizes(site) for site in sites])
        weights = formulas.magnitudes(sizes_BC, problem.ties)
        alphas = _grid(search) if pinned is None else [pinned]
        proposals = _along("alpha", alphas, lambda a: formulas.by_alpha(activations, weights, a))
    # Elsewhere, no channel keeps its size from token to token.
    is_free = pinned is None and search.mode == "solve" and not search.power_of_two
    aligns = is_free and sites[0].from_norm and not problem.ties and aligning.can_align(scheme)
    if aligns:
        offset_BC = aligning.best_offsets(problem.probe)
        proposals = [replace(proposal, offset=offset_BC) for proposal in proposals]
    return proposals, output_loss(problem, scheme, aligns)


def _for_logits(
    sites: Sequence[Site], reader: SiteReader, search: Search, scheme: Scheme, pinned: float | None
) -> tuple[list[_Proposal], Loss]:
    ties = sites[0].ties
    assert ties
    q_BRC, k_BRC = (
        torch.stack([reader.sample(site.taps[side], _FIT_ROWS).later_RC for site in sites])
        for side in (0, 1)
    )
    keys = [site.taps[1] for site in sites]
    absmax, magnitude = (reader.vectors(keys, name) for name in ("absmax", "magnitude"))
    alphas = _grid(search) if pinned is None else [pinned]
    proposals = _along("alpha", alphas, formulas.magnitudes(magnitude, ties).pow)
    return proposals, logit_loss(q_BRC, k_BRC, absmax, ties)


def _grid(search: Search) -> list[float]:
    return [round(float(value), 10) for value in np.linspace(search.min, search.max, search.steps)]


def _along(name: str, values: Sequence[float], scale: Callable[[float], Tensor]) -> list[_Proposal]:
    return [_Proposal(name, value, scale(value)) for value in values]


def _snapped(site: Site, scale: Tensor, reader: SiteReader) -> Tensor:
    if site.ties or not site.from_norm:
        return scale
    norm = site.sources[0]
    return limits.snap(scale, reader.matrix(norm)[0], norm.offset, reader.dtypes[norm.tensor])
