"""How compressed-tensors stores a quantized matrix."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ray_smooth.checkpoint.writer import TensorSpec
from ray_smooth.scales.channels import grouped, ungrouped
from ray_smooth.scales.quantizers import Quantizer, quantize


@dataclass(frozen=True)
class StoredFormat:
    """One level for each weight, and a float32 step for each group of them.

    The tensors' names are relative to their module.
    """

    quantizer: Quantizer

    @property
    def name(self) -> str:
        return "int-quantized" if self.quantizer.numbers.integer else "float-quantized"

    def describe(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        """The tensors that `encode` gives for a matrix of this shape."""
        quantizer = self.quantizer
        steps: tuple[int, ...] = (1,)
        if quantizer.rows:
            groups = math.ceil(columns / (quantizer.columns or columns))
            steps = math.ceil(rows / quantizer.rows), groups
        return {
            "weight": TensorSpec(quantizer.numbers.dtype, (rows, columns)),
            "weight_scale": TensorSpec(torch.float32, steps),
        }

    def encode(self, w_OC: Tensor, shared_absmax: Tensor | None) -> dict[str, Tensor]:
        """Round a matrix. Per tensor, `shared_absmax` is the range that sets its step."""
        levels_OGc, step_OG = quantize(w_OC, self.quantizer, shared_absmax)
        steps = step_OG[:: self.quantizer.rows] if self.quantizer.rows else step_OG[0]
        return {
            "weight": ungrouped(levels_OGc, w_OC.shape[1]).to(self.quantizer.numbers.dtype),
            "weight_scale": steps.float().clone(memory_format=torch.contiguous_format),
        }

    def decode(self, stored: Mapping[str, Tensor]) -> Tensor:
        """The float32 matrix that a server computes with: each level times its step."""
        levels_OC, step_OG = stored["weight"].float(), stored["weight_scale"]
        rows, columns = levels_OC.shape
        if self.quantizer.rows:
            step_OG = step_OG.repeat_interleave(self.quantizer.rows, 0)[:rows]
        levels_OGc = grouped(levels_OC, self.quantizer.columns)
        return ungrouped(levels_OGc.mul_(step_OG[..., None]), columns)
