"""What is known about a batch of sites of one shape."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ray_smooth.plan.site import Ties


@dataclass(frozen=True)
class Rows:
    values_BRC: Tensor
    weights_BR: Tensor  # how much each row counts


@dataclass(frozen=True)
class Problem:
    fit: Rows  # for the solver
    probe: Rows  # for judging candidates
    absmax_BC: Tensor  # over all calibration tokens: the static range
    magnitude_BC: Tensor  # absmax after clipping, or its EMA: what the formulas use
    later_absmax_BC: Tensor  # without first tokens
    mean_square_BC: Tensor  # over all tokens, weighted as the rows are
    tokens_B: Tensor
    weights_BOC: Tensor  # the quantized sinks, stacked
    columns_BC: Tensor  # their sums of squares
    input_costs_BC: Tensor | None  # of noise in each channel, from the backward walk, on any scale
    source_BCI: Tensor | None  # the source's rows, where they share a quantization step
    ties: Ties | None

    def spikes(self) -> Tensor:
        """The large value that each channel takes at least once, though a sample will miss it."""
        return floor(torch.minimum(self.later_absmax_BC, self.magnitude_BC), 0.1)


def median(values_BC: Tensor) -> Tensor:
    """The median of the channels above 0, or 1 if there are none."""
    live = values_BC.masked_fill(values_BC <= 0, torch.nan)
    return live.nanmedian(-1, keepdim=True).values.nan_to_num(1.0)


def floor(values_BC: Tensor, share: float) -> Tensor:
    """Lift dead channels and zero columns, which would make every scale NaN."""
    return torch.maximum(values_BC, share * median(values_BC))


def first_token_weight(first_energy: Tensor, later_energy: Tensor, natural: Tensor) -> Tensor:
    """How much all first tokens count where they are nothing special, if all later ones count 1.

    They may be a thousand times larger than the rest without mattering more, since the next norm
    scales their errors down with them.
    """
    return torch.fmin(0.5 * later_energy / first_energy, natural)
