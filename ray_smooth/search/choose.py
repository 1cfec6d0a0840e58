"""Tries each site's candidates and keeps the best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ray_smooth.config import Quant, Search
from ray_smooth.plan.policy import Step
from ray_smooth.plan.site import Site
from ray_smooth.plan.wiring import Shapes
from ray_smooth.scales import formulas
from ray_smooth.scales.limits import constrain, snap
from ray_smooth.scales.losses import Loss, logit_loss, output_loss
from ray_smooth.scales.quantizers import Quantizer, Scheme
from ray_smooth.scales.solver import solve
from ray_smooth.search.batches import batches
from ray_smooth.search.inputs import Evidence, Inputs
from ray_smooth.search.results import NONE, Candidate, Outcome

_FIT_ROWS, _PROBE_ROWS, _ALL_ROWS = 512, 256, 1 << 30
_BATCH_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 29}  # a CPU does best within its cache
_DEFAULT_ALPHA = 0.5


@dataclass(frozen=True)
class _Proposal:
    name: str
    parameter: float | None
    scale: Tensor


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
    scales: dict[str, Tensor] = {}
    outcomes: dict[str, Outcome] = {}
    budget = _BATCH_ELEMENTS.get(evidence.device.type, _BATCH_ELEMENTS["cpu"])
    for batch in batches(steps, evidence.taps, shapes, budget):
        earlier = [step.site for step in steps if step.site.name in scales]
        inputs = Inputs(evidence, earlier, scales, search.use_ema)
        for outcome in _search_batch(batch, inputs, search, scheme):
            outcomes[outcome.site] = outcome
            scales[outcome.site] = torch.from_numpy(outcome.scale).to(evidence.device)
    return [outcomes[step.site.name] for step in steps]


def _search_batch(
    batch: Sequence[Step], inputs: Inputs, search: Search, scheme: Scheme
) -> list[Outcome]:
    sites, pinned = [step.site for step in batch], batch[0].alpha
    if pinned is None and search.mode == "fixed":
        pinned = _DEFAULT_ALPHA
    propose = _for_logits if sites[0].on_logits else _for_outputs
    proposals, loss = propose(sites, inputs, search, scheme, pinned)
    low, high = (torch.stack(side) for side in zip(*map(inputs.limits, sites), strict=True))
    source = None
    if scheme.weights.rows is None and not sites[0].from_norm and not sites[0].on_logits:
        source = torch.stack([inputs.source_shares(site) for site in sites])
    allowed = [constrain(p.scale, low, high, search.power_of_two, source) for p in proposals]
    proposals.insert(0, _Proposal(NONE, None, torch.ones_like(low)))

    scales_KBC = torch.stack([proposals[0].scale, *allowed])
    losses_KB = torch.stack([loss(scale) for scale in scales_KBC])
    best_B = losses_KB.nan_to_num(torch.inf).argmin(0)  # a tie goes to no smoothing
    if pinned is not None:
        best_B = torch.ones_like(best_B)
    chosen = scales_KBC.take_along_dim(best_B[None, :, None], 0)[0]
    chosen = torch.stack([_snapped(*pair, inputs) for pair in zip(sites, chosen, strict=True)])

    outcomes = []
    for site, scale, losses, best in zip(
        sites, chosen.cpu().numpy(), losses_KB.T.tolist(), best_B.tolist(), strict=True
    ):
        tried = [Candidate(p.name, p.parameter, x) for p, x in zip(proposals, losses, strict=True)]
        outcomes.append(Outcome(site.name, site.applier, scale.copy(), tuple(tried), best))
    return outcomes


def _for_outputs(
    sites: Sequence[Site], inputs: Inputs, search: Search, scheme: Scheme, pinned: float | None
) -> tuple[list[_Proposal], Loss]:
    solving = pinned is None and search.mode == "solve" and scheme.integer
    probe = _PROBE_ROWS if solving or pinned is not None else _ALL_ROWS
    problem = inputs.problem(sites, _FIT_ROWS if solving else 0, probe, scheme.weights.rows != 1)
    activations = formulas.magnitudes(problem.magnitude_BC, problem.ties)
    if solving:
        proposals = [_Proposal(name, None, scale) for name, scale in solve(problem, scheme).items()]
    elif pinned is None and search.mode == "act_first":
        clamp = search.clamp_min, search.clamp_max
        proposals = _along(
            "act_first", _grid(search), lambda m: formulas.activations_first(activations, m, *clamp)
        )
    else:
        weights = formulas.magnitudes(problem.weights_BOC.abs().amax(1), problem.ties)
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
    absmax, magnitude = (
        torch.stack([inputs.vector(site.taps[1], name) for site in sites])
        for name in ("absmax", "magnitude")
    )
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
    return snap(scale, inputs.matrix(norm)[0], norm.offset, inputs.dtypes[norm.tensor])
