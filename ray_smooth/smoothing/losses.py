"""What a candidate scale costs under real quantization, relative to the output's energy."""

from collections.abc import Callable

import torch
from torch import Tensor

from ray_smooth.checkpoint.channels import expand, pool
from ray_smooth.numbers.groups import grouped
from ray_smooth.numbers.levels import FP8
from ray_smooth.numbers.quantizers import KV_CACHE, Scheme, fake_quantize
from ray_smooth.numbers.steps import PowersOfTwo
from ray_smooth.plan.site import Ties
from ray_smooth.smoothing.problem import Problem

# From each site's scales, and the static range that it shares with others, to each site's loss.
Loss = Callable[[Tensor, float], Tensor]


def output_loss(problem: Problem, scheme: Scheme, aligned: bool = False) -> Loss:
    """The mean squared error of the sinks' output, with allowances for what the rows miss.

    `aligned` scales count on a static step that is a power of two.
    """
    x_BRC, counts_BR = problem.probe.values_BRC, problem.probe.weights_BR
    w_BOC, columns_BC = problem.weights_BOC, problem.columns_BC
    y_BRO = x_BRC @ w_BOC.mT
    sampled_BC = (counts_BR[..., None] * x_BRC.square()).sum(1)
    missed_BC = (problem.mean_square_BC - sampled_BC).clamp(min=0)
    energy_B = (y_BRO.square().sum(-1) * counts_BR).sum(-1) + (missed_BC * columns_BC).sum(-1)
    spikes_BC = problem.spikes()
    noisy_BC = columns_BC.masked_fill(problem.absmax_BC == 0, 0)  # zeros are rounded exactly
    activations = scheme.activations

    def loss(scale: Tensor, shared: float) -> Tensor:
        s_BC = expand(scale, problem.ties, x_BRC.shape[-1])
        largest_B = (problem.absmax_BC / s_BC).amax(-1).clamp(min=shared)
        static = largest_B if scheme.needs_range else None
        if aligned and scheme.static:
            static = PowersOfTwo().plain(largest_B, FP8) * FP8.largest
        scaled_BOC = w_BOC * s_BC[:, None]
        rounded_BOC = fake_quantize(scaled_BOC, scheme.weights)
        rounded_BRC = x_BRC / s_BC[:, None]
        if activations:
            rounded_BRC = fake_quantize(rounded_BRC, activations, static)
        error_B = ((rounded_BRC @ rounded_BOC.mT).sub_(y_BRO).square_().sum(-1) * counts_BR).sum(-1)
        lost_BC = scaled_BOC.sub_(rounded_BOC).square_().sum(1)
        error_B += (lost_BC * missed_BC / s_BC.square()).sum(-1)
        if activations and activations.levels.integer and not scheme.static:
            noise = 1 / (12 * activations.levels.largest**2)  # step² / 12, per squared absmax
            ranges_BG, through_BG = (
                grouped(values, activations.columns).sum(-1)
                for values in ((spikes_BC / s_BC).square(), noisy_BC * s_BC.square())
            )
            error_B += (ranges_BG * through_BG).sum(-1) * noise / problem.tokens_B
        if problem.source_BCI is not None:
            output_BC = pool(problem.mean_square_BC * columns_BC, problem.ties, "sum")
            share_BC = _source_error(problem.source_BCI / scale[..., None], scheme)
            error_B += (share_BC * output_BC).sum(-1)
        return _relative(error_B, energy_B)

    return loss


def logit_loss(q_BRC: Tensor, k_BRC: Tensor, k_absmax_BC: Tensor, ties: Ties) -> Loss:
    """The mean squared error of attention logits, for a KV cache with one static FP8 scale."""
    kv_heads = k_BRC.shape[-1] // ties.head_dim
    q_BHRD = q_BRC.unflatten(-1, (kv_heads, -1, ties.head_dim)).transpose(1, 2).flatten(2, 3)
    gram_BHDD = q_BHRD.mT @ q_BHRD  # gives the sum over every pair of a query and a key

    def energy(keys_BRC: Tensor) -> Tensor:
        k_BHRD = keys_BRC.unflatten(-1, (kv_heads, ties.head_dim)).transpose(1, 2)
        return ((k_BHRD @ gram_BHDD) * k_BHRD).sum((1, 2, 3))

    energy_B = energy(k_BRC)

    def loss(scale: Tensor, shared: float) -> Tensor:
        s_BC = expand(scale, ties, k_BRC.shape[-1])
        rounded_BRC = fake_quantize(k_BRC / s_BC[:, None], KV_CACHE, (k_absmax_BC / s_BC).amax(-1))
        return _relative(energy(rounded_BRC * s_BC[:, None] - k_BRC), energy_B)

    return loss


def _source_error(source_BCI: Tensor, scheme: Scheme) -> Tensor:
    error_BCI = fake_quantize(source_BCI, scheme.weights) - source_BCI
    return _relative(error_BCI.square().sum(-1), source_BCI.square().sum(-1))


def _relative(error: Tensor, energy: Tensor) -> Tensor:
    return torch.where(energy > 0, error / energy, 0.0)
