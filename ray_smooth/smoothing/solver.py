"""Finds every channel's scale at once, by minimizing a model of the rounding noise.

docs/search.md gives the model. It is a sum of terms of one form, and convex in log s.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ray_smooth.checkpoint.channels import expand, pool
from ray_smooth.numbers.groups import grouped, ungrouped
from ray_smooth.numbers.levels import Levels
from ray_smooth.numbers.quantizers import Quantizer, Scheme
from ray_smooth.smoothing.formulas import by_alpha, magnitudes
from ray_smooth.smoothing.limits import normalize
from ray_smooth.smoothing.problem import Problem, floor, median

_ITERATIONS = 24
_P_ROWS = 6  # many maxima are averaged, and a soft one carries over to other text better
_P_SINGLE = 16  # one maximum sets the step for everything
_P_FLOAT = 8  # for FP4, in whose short groups the largest value is often an outlier
_GPTQ_GAIN = 2  # beside int8 activations, it about halves what the weights' noise costs
_TINY = 1e-30


@dataclass(frozen=True)
class _Noise:
    """(The sum of squared steps) x (the energy that their noise meets), within each group.

    The rounded values are multiplied by s^sign, and the other side is divided by it.
    """

    absmax_BC: Tensor
    powers_BGRc: Tensor  # (magnitude / absmax)^p
    weights_BR: Tensor
    through_BC: Tensor
    sign: int
    p: int
    group: int | None
    rare_BC: Tensor | None = None  # squared steps of rows that the sample lacks

    def pulls(self, scale_BC: Tensor) -> tuple[Tensor, Tensor]:
        """The positive and the negative part of the gradient in log s."""
        factor_BC = scale_BC if self.sign > 0 else scale_BC.reciprocal()
        absmax_BGc = grouped(self.absmax_BC * factor_BC, self.group)
        largest = absmax_BGc.amax(-1, keepdim=True)
        powers_BGc = (absmax_BGc / largest).pow(self.p)
        sums_BGR = (powers_BGc[..., None, :] @ self.powers_BGRc.mT)[..., 0, :].clamp(min=_TINY)
        slopes_BGR = self.weights_BR[:, None] * sums_BGR.pow(2 / self.p - 1)
        steps_BGc = (slopes_BGR[..., None, :] @ self.powers_BGRc)[..., 0, :] * powers_BGc
        steps_BGc *= largest.square()
        squares_BC = factor_BC.square()
        if self.rare_BC is not None:
            steps_BGc += grouped(self.rare_BC * squares_BC, self.group)
        through_BGc = grouped(self.through_BC / squares_BC, self.group)
        width = scale_BC.shape[-1]
        own = ungrouped(steps_BGc * through_BGc.sum(-1, keepdim=True), width)
        other = ungrouped(through_BGc * steps_BGc.sum(-1, keepdim=True), width)
        return (own, other) if self.sign > 0 else (other, own)


def _noise(
    sizes_BRC: Tensor,
    weights_BR: Tensor,
    through_BC: Tensor,
    sign: int,
    group: int | None,
    levels: Levels,
) -> _Noise:
    """The noise of rounding rows whose magnitudes are `sizes_BRC`, which it overwrites."""
    p = _P_ROWS if sizes_BRC.shape[1] > 1 else _P_SINGLE
    p = p if levels.integer else _P_FLOAT
    absmax_BC = floor(sizes_BRC.amax(1), 0.1)
    # The clamp keeps the powers clear of denormal numbers, which are slow on many CPUs.
    shares_BRC = sizes_BRC.div_(absmax_BC[:, None]).clamp_(min=1e-24 ** (1 / p))
    powers_BRC = shares_BRC.square_().pow_(p // 2)  # a cube has a fast path
    powers_BGRc = grouped(powers_BRC, group).transpose(1, 2).contiguous()
    return _Noise(absmax_BC, powers_BGRc, weights_BR, through_BC, sign, p, group)


def solve(problem: Problem, scheme: Scheme, shrink: float) -> dict[str, Tensor]:
    """Candidate scales, by name."""
    columns_BC = floor(problem.columns_BC, 0.01)
    energy_BC = floor(problem.mean_square_BC, 0.01)
    weights = [_weight_noise(problem, scheme, energy_BC)]
    if problem.source_BCI is not None:
        weights.append(_source_noise(problem, problem.source_BCI, scheme, energy_BC * columns_BC))
    if (inputs := scheme.smoothed_activations) is None:
        start = pool(torch.ones_like(energy_BC), problem.ties, "max")
        return {"solve": _descend(weights, start, problem).pow(shrink)}
    if problem.input_costs_BC is not None:
        costs_BC = floor(problem.input_costs_BC, 0.01)
        gain = _GPTQ_GAIN if inputs.levels.integer else 1
        total_B1 = costs_BC.sum(1, True)  # 0 where no gradient came
        costs_BC *= gain * columns_BC.sum(1, True) / total_B1
        columns_BC = costs_BC.where(total_B1 > 0, columns_BC)
    # Noise grows with the square of the step, so the side with more levels counts for less.
    levels = scheme.weights.levels.largest / inputs.levels.largest
    activations = _activation_noise(problem, inputs, columns_BC * levels**2)
    start = by_alpha(
        magnitudes(problem.absmax_BC, problem.ties),
        magnitudes(weights[0].absmax_BC, problem.ties),
        0.5,
    )
    scale = _descend([activations, *weights], start, problem)
    if not scheme.static:
        return {"solve": scale.pow(shrink)}
    # A spike can force a row's step so high that its other weights round to zero. Their error
    # stops growing there, while the model's does not, so also try scales that spare weights less.
    candidates = {"solve": scale}
    for share in (0.1, 0.01):
        lighter = [replace(term, through_BC=term.through_BC * share) for term in weights]
        scale = candidates[f"solve, weights x{share}"] = _descend(
            [activations, *lighter], scale, problem
        )
    return candidates


def _descend(terms: list[_Noise], scale: Tensor, problem: Problem) -> Tensor:
    rate = 1 / (max(term.p for term in terms) + 2)
    for _ in range(_ITERATIONS):
        scale_BC = expand(scale, problem.ties, problem.absmax_BC.shape[-1])
        positive, negative = (
            pool(sum(parts[1:], parts[0]), problem.ties, "sum")
            for parts in zip(*(term.pulls(scale_BC) for term in terms), strict=True)
        )
        scale = normalize(scale * (negative / positive).pow(rate))
    return scale


def _activation_noise(problem: Problem, quantizer: Quantizer, columns_BC: Tensor) -> _Noise:
    levels, rows = quantizer.levels, problem.fit
    if quantizer.granularity == "tensor":
        range_BRC = _expected_absmax(problem)[:, None]
        return _noise(range_BRC, rows.weights_BR.sum(1, keepdim=True), columns_BC, -1, None, levels)
    noise = _noise(
        rows.values_BRC.abs(), rows.weights_BR, columns_BC, -1, quantizer.columns, levels
    )
    return replace(noise, rare_BC=problem.spikes().square() / problem.tokens_B[:, None])


def _expected_absmax(problem: Problem) -> Tensor:
    """What each channel may reach on other text: its absmax a, or h a^k median(a)^(1 - k) if more.

    The heavier the input's tails, the less a small absmax says. So (h, k) goes from (1.5, 0.5),
    where the peaks are those of normal noise, to (2, 0.25), where they are twice as high.
    """
    later_BC = floor(problem.later_absmax_BC, 0.1)
    peak_B1 = median(later_BC / floor(problem.mean_square_BC, 0.01).sqrt())
    normal_peak_B1 = (2 * problem.tokens_B.clamp(min=2).log()).sqrt()[:, None]
    heaviness_B1 = (peak_B1 / normal_peak_B1 - 1).clamp(0, 1)
    headroom_B1, own_B1 = 1.5 + 0.5 * heaviness_B1, 0.5 - 0.25 * heaviness_B1
    room_BC = headroom_B1 * later_BC**own_B1 * median(later_BC) ** (1 - own_B1)
    return torch.maximum(problem.absmax_BC, room_BC)


def _weight_noise(problem: Problem, scheme: Scheme, energy_BC: Tensor) -> _Noise:
    sizes_BOC = problem.weights_BOC.abs()
    rows_BO = torch.ones_like(sizes_BOC[..., 0])
    if scheme.weights.rows != 1:
        sizes_BOC = grouped(sizes_BOC.mT, scheme.weights.rows).amax(-1).mT
        rows_BO = grouped(rows_BO, scheme.weights.rows).sum(-1)
    return _noise(sizes_BOC, rows_BO, energy_BC, 1, scheme.weights.columns, scheme.weights.levels)


def _source_noise(
    problem: Problem, source_BCI: Tensor, scheme: Scheme, output_BC: Tensor
) -> _Noise:
    """The noise in the source's rows. One that shrinks keeps its neighbours' step, and suffers."""
    width = output_BC.shape[-1]
    sizes_BC = expand(source_BCI.abs().amax(-1), problem.ties, width)
    squares_BC = expand(floor(source_BCI.square().mean(-1), 0.01), problem.ties, width)
    once_BR = torch.ones_like(sizes_BC[:, :1])
    through_BC, weights = output_BC / squares_BC, scheme.weights
    return _noise(sizes_BC[:, None], once_BR, through_BC, -1, weights.rows, weights.levels)
