"""Tries each site's candidates and keeps the best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.config import Quant, Search
from ray_smooth.plan.policy import Step
from ray_smooth.plan.site import Layer, Site
from ray_smooth.plan.stacked import Shapes
from ray_smooth.scales import formulas, limits
from ray_smooth.scales.losses import Loss, logit_loss, output_loss
from ray_smooth.scales.quantizers import Quantizer, Scheme
from ray_smooth.scales.solver import solve
from ray_smooth.search.batches import batches
from ray_smooth.search.inputs import Evidence, Inputs
from ray_smooth.search.results import LEVEL, NONE, Candidate, Outcome

_FIT_ROWS, _PROBE_ROWS, _ALL_ROWS = 512, 256, 1 << 30
_BATCH_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 29}  # a CPU does best within its cache
_DEFAULT_ALPHA = 0.5
_SHRINK, _EXPERT_SHRINK = 0.9, 0.5  # powers: the solver's optimum fits the text too well


@dataclass(frozen=True)
class _Proposal:
    name: str
    parameter: float | None
    scale: Tensor


@dataclass(frozen=True)
class _Shared:
    """vLLM keeps one static range for all of a layer's experts, so they are brought to one."""

    before: float
    after: float


def scheme_of(quant: Quant) -> Scheme:
    return Scheme(
        Quantizer(quant.activations.type, quant.activations.granularity, quant.group_size),
        Quantizer(quant.weights.type, quant.weights.granularity, quant.group_size),
    )


@torch.no_grad()
def search_steps(
    steps: Sequence[Step], evidence: Evidence, shapes: Shapes, search: Search, scheme: Scheme
) -> list[Outcome]:
    """Search whole layers. A site sees the weights as the earlier steps left them."""
    earlier, outcomes = Folds(), {}
    budget = _BATCH_ELEMENTS.get(evidence.device.type, _BATCH_ELEMENTS["cpu"])
    ranges = _expert_ranges(steps, evidence) if scheme.static else {}
    for batch in batches(steps, evidence.taps, shapes, budget):
        inputs = Inputs(evidence, shapes, earlier, search.use_ema)
        shared = ranges.get(batch[0].site.layer) if batch[0].site.expert is not None else None
        for step, outcome in zip(
            batch, _search_batch(batch, inputs, search, scheme, shared), strict=True
        ):
            outcomes[outcome.site] = outcome
            earlier.add(step.site, torch.from_numpy(outcome.scale).to(evidence.device))
    return [outcomes[step.site.name] for step in steps]


def _expert_ranges(steps: Sequence[Step], evidence: Evidence) -> dict[Layer, _Shared]:
    tops: dict[Layer, list[float]] = {}
    for site in (step.site for step in steps if step.site.expert is not None):
        if top := float(evidence.stats[site.taps[0]].absmax.max()):
            tops.setdefault(site.layer, []).append(top)
    return {layer: _Shared(max(some), float(np.median(some))) for layer, some in tops.items()}


def _search_batch(
    batch: Sequence[Step], inputs: Inputs, search: Search, scheme: Scheme, shared: _Shared | None
) -> list[Outcome]:
    sites, pinned = [step.site for step in batch], batch[0].alpha
    if pinned is None and search.mode == "fixed":
        pinned = _DEFAULT_ALPHA
    propose = _for_logits if sites[0].on_logits else _for_outputs
    proposals, loss = propose(sites, inputs, search, scheme, pinned)
    ones = torch.ones_like(proposals[0].scale)
    if shared and pinned is None:
        proposals.append(_Proposal(LEVEL, None, ones))
    scales_KBC = torch.stack([ones, *_allowed(proposals, sites, inputs, search, scheme, shared)])
    proposals.insert(0, _Proposal(NONE, None, ones))

    ranges = [shared.before, *[shared.after] * len(proposals)] if shared else [0.0] * len(proposals)
    losses_KB = torch.stack([loss(*pair) for pair in zip(scales_KBC, ranges, strict=False)])
    # A tie goes to no smoothing. An expert that kept its own range would spoil the shared one.
    first = int(shared is not None)
    best_B = losses_KB[first:].nan_to_num(torch.inf).argmin(0) + first
    if pinned is not None:
        best_B = torch.ones_like(best_B)
    tokens_B = inputs.counts([site.taps[-1] for site in sites], "tokens")
    best_B *= tokens_B > 0
    chosen = scales_KBC.take_along_dim(best_B[None, :, None], 0)[0]
    chosen = torch.stack([_snapped(*pair, inputs) for pair in zip(sites, chosen, strict=True)])

    outcomes = []
    for site, scale, losses, best in zip(
        sites, chosen.cpu().numpy(), losses_KB.T.tolist(), best_B.tolist(), strict=True
    ):
        tried = [Candidate(p.name, p.parameter, x) for p, x in zip(proposals, losses, strict=True)]
        outcomes.append(Outcome(site.name, site.applier, scale.copy(), tuple(tried), best))
    return outcomes


def _allowed(
    proposals: Sequence[_Proposal],
    sites: Sequence[Site],
    inputs: Inputs,
    search: Search,
    scheme: Scheme,
    shared: _Shared | None,
) -> Tensor:
    """The proposals with their common factor chosen, within what the tensors can hold."""
    site, taps, exact = sites[0], [site.taps[-1] for site in sites], search.power_of_two
    scales_KBC = torch.stack([proposal.scale for proposal in proposals])
    trust_B1 = limits.trust(inputs.counts(taps, "tokens"))
    if site.expert is not None:
        scales_KBC = scales_KBC.pow(trust_B1)
    scales_KBC = limits.settle(scales_KBC, exact)
    if shared:
        factor = limits.keep_range(scales_KBC, inputs.vectors(taps, "absmax") / shared.after, exact)
        # An expert with few tokens has not shown its range, so it is hardly stretched.
        scales_KBC *= torch.maximum(factor, factor.pow(trust_B1))
    elif scheme.weights.rows is None and not site.from_norm and not site.on_logits:
        # A fused neighbour shares the source's step, which must not grow.
        shares_BC = torch.stack([inputs.source_shares(site) for site in sites])
        scales_KBC *= limits.keep_range(scales_KBC, shares_BC, exact)
    return limits.bound(scales_KBC, *inputs.limits(sites), exact)


def _for_outputs(
    sites: Sequence[Site], inputs: Inputs, search: Search, scheme: Scheme, pinned: float | None
) -> tuple[list[_Proposal], Loss]:
    solving = pinned is None and search.mode == "solve" and scheme.integer
    probe = _PROBE_ROWS if solving or pinned is not None else _ALL_ROWS
    problem = inputs.problem(sites, _FIT_ROWS if solving else 0, probe, scheme.weights.rows != 1)
    activations = formulas.magnitudes(problem.magnitude_BC, problem.ties)
    if solving:
        shrink = _SHRINK if sites[0].expert is None else _EXPERT_SHRINK
        proposals = [_Proposal(n, None, s) for n, s in solve(problem, scheme, shrink).items()]
    elif pinned is None and search.mode == "act_first":
        clamp = search.clamp_min, search.clamp_max
        proposals = _along(
            "act_first", _grid(search), lambda m: formulas.activations_first(activations, m, *clamp)
        )
    else:
        sizes_BC = torch.stack([inputs.sink_sizes(site) for site in sites])
        weights = formulas.magnitudes(sizes_BC, problem.ties)
        alphas = _grid(search) if pinned is None else [pinned]
        proposals = _along("alpha", alphas, lambda a: formulas.by_alpha(activations, weights, a))
    return proposals, output_loss(problem, scheme)


def _for_logits(
    sites: Sequence[Site], inputs: Inputs, search: Search, scheme: Scheme, pinned: float | None
) -> tuple[list[_Proposal], Loss]:
    ties = sites[0].ties
    assert ties
    q_BRC, k_BRC = (
        torch.stack([inputs.sample(site.taps[side], _FIT_ROWS).later_RC for site in sites])
        for side in (0, 1)
    )
    keys = [site.taps[1] for site in sites]
    absmax, magnitude = (inputs.vectors(keys, name) for name in ("absmax", "magnitude"))
    alphas = _grid(search) if pinned is None else [pinned]
    proposals = _along("alpha", alphas, formulas.magnitudes(magnitude, ties).pow)
    return proposals, logit_loss(q_BRC, k_BRC, absmax, ties)


def _grid(search: Search) -> list[float]:
    return [round(float(value), 10) for value in np.linspace(search.min, search.max, search.steps)]


def _along(name: str, values: Sequence[float], scale: Callable[[float], Tensor]) -> list[_Proposal]:
    return [_Proposal(name, value, scale(value)) for value in values]


def _snapped(site: Site, scale: Tensor, inputs: Inputs) -> Tensor:
    if site.ties or not site.from_norm:
        return scale
    norm = site.sources[0]
    return limits.snap(scale, inputs.matrix(norm)[0], norm.offset, inputs.dtypes[norm.tensor])
