"""Applies a planned rotation to a checkpoint's tensors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ray_smooth.checkpoint.channels import view_span
from ray_smooth.checkpoint.rotation_matrix import rotate
from ray_smooth.checkpoint.weights import Weights, all_finite, require_finite
from ray_smooth.errors import SmoothError
from ray_smooth.plan.rotation import Gain, Rotation, Turn
from ray_smooth.utils.devices import kind_of

_BLOCK_VALUES = {"cpu": 1 << 18, "cuda": 1 << 26}  # in float64 at a time


@dataclass(frozen=True)
class RotatedWeights:
    source: Weights
    rotation: Rotation
    seed: int

    def only(self, names: Iterable[str]) -> Self:
        """What it takes to make these tensors, for a task."""
        names = list(names)
        rotation = self.rotation.only(names)
        gains = [g.tensor for turns in rotation.turns.values() for t in turns for g in t.gains]
        source = self.source.only([*map(self.stored_name, names), *gains])
        return replace(self, source=source, rotation=rotation)

    def stored_name(self, name: str) -> str:
        """The tensor of the source that a rotated one is made from."""
        return self.rotation.untied.get(name, name)

    def changes(self, name: str) -> bool:
        return name in self.rotation.turns or name in self.rotation.absorbed

    def apply(self, name: str, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """A rotated copy of the tensor, in float32 or wider."""
        result = tensor.to(torch.promote_types(tensor.dtype, dtype), copy=True)
        if gain := self.rotation.absorbed.get(name):
            result.fill_(1 - gain.offset)
        for turn in self.rotation.turns.get(name, ()):
            self._turn(torch.atleast_2d(result), turn)
        return result

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """A changed tensor in its own dtype, in runs of rows, each with the number of its first."""
        stored, turns = self.stored_name(name), self.rotation.turns.get(name, ())
        by_row = len(self.source.shapes[stored]) == 2 and all(turn.axis == -1 for turn in turns)
        blocks = self.source.row_blocks(stored) if by_row else [(0, self.source.read(stored))]
        for first, block in blocks:
            require_finite(stored, block)
            if not all_finite(rotated := self.apply(name, block).to(block.dtype)):
                raise SmoothError(
                    f"Once rotated, {name} overflows {block.dtype}. Store the model in bfloat16."
                )
            yield first, rotated

    def _turn(self, matrix: Tensor, turn: Turn) -> None:
        gain_C = torch.ones(turn.size, dtype=torch.float64, device=matrix.device)
        for gain in turn.gains:
            gain_C *= self._gain(gain)
        runs = view_span(matrix, turn.axis, turn.span).unflatten(-1, (-1, turn.size))
        for some in runs.split(max(_BLOCK_VALUES[kind_of(matrix.device)] // turn.span.width, 1)):
            some.copy_(rotate(some * gain_C, self.seed))

    def _gain(self, gain: Gain) -> Tensor:
        require_finite(gain.tensor, weight_C := self.source.read(gain.tensor))
        gain_C = weight_C.double() + gain.offset
        return gain_C / gain_C.square().mean().sqrt() if gain.relative else gain_C
