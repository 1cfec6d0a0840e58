"""One layer with random weights, built from tensors of the checkpoint's own names and shapes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ray_smooth.errors import SmoothError
from ray_smooth.modeling.one_layer import build_layer
from ray_smooth.plan.configs import expert_count, one_layer
from ray_smooth.plan.experts import expert_axis
from ray_smooth.plan.names import expert_number, has_row_for_each_expert
from ray_smooth.plan.site import Layer
from ray_smooth.plan.stacked import Shapes

EXPERTS = 2  # stand for all
_MOST_WEIGHTS = 1 << 32


@dataclass(frozen=True)
class Stored:
    """A module of the checkpoint, and where its rows lie in a weight of transformers' class."""

    module: str
    start: int
    rows: int


class Specimen:
    """`shapes` are those of the layer's tensors."""

    def __init__(self, config: Any, layer: Layer, shapes: Shapes) -> None:
        self.layer, count = layer, expert_count(config)
        self.config = one_layer(config, layer.index, EXPERTS if count else None)
        random = torch.Generator().manual_seed(0)
        kept = dict(_few_experts(shapes, count))
        if (weights := sum(map(math.prod, kept.values()))) > _MOST_WEIGHTS:
            raise SmoothError(
                f"{layer.name} has {weights:,} weights beside its experts: too many to hold."
            )
        self.tensors = {name: _random(name, shape, random) for name, shape in kept.items()}

    def build(self, tensors: Mapping[str, Tensor]) -> Any:
        model = build_layer(self.config, self.layer, tensors, torch.float32)
        return model.requires_grad_(False)

    def stored_as(self, module: nn.Module) -> list[Stored]:
        """The checkpoint's modules that fill a module's weight, recognised by their values.

        transformers may rename a tensor as it loads it, or join the rows of several.
        """
        weight: Any = module.weight
        found = [
            Stored(name.removesuffix(".weight"), start, len(tensor))
            for name, tensor, start in self._within(weight)
            if name.endswith(".weight")
        ]
        whole = sum(part.rows for part in found) == len(weight)
        return sorted(found, key=lambda part: part.start) if whole else []

    def first_expert(self, stacked_EOI: Tensor) -> list[str]:
        """The tensors that fill the first expert of a 3-D weight, in the order of their rows."""
        for name, tensor in self.tensors.items():
            if tensor.dim() == 3 and any(_same(tensor, x) for x in (stacked_EOI, stacked_EOI.mT)):
                return [self._relative(name)]
        parts = sorted(self._within(stacked_EOI[0], stacked=True), key=lambda part: part[2])
        return [name for name, *_ in parts]

    def _within(self, weight: Tensor, stacked: bool = False) -> Iterator[tuple[str, Tensor, int]]:
        for name, tensor in self.tensors.items():
            if stacked and tensor.dim() == 3:
                tensor = tensor[0]
            if tensor.dim() != weight.dim() or tensor.shape[1:] != weight.shape[1:]:
                continue
            firsts = weight.reshape(len(weight), -1)[:, 0] == tensor.flatten()[0]
            for start in firsts.nonzero().flatten().tolist():
                if _same(tensor, weight[start : start + len(tensor)]):
                    yield self._relative(name), tensor, start

    def _relative(self, name: str) -> str:
        return name.removeprefix(f"{self.layer.name}.")


def _same(stored: Tensor, loaded: Tensor) -> bool:
    """Random values make the first and the last row proof enough."""
    if stored.shape != loaded.shape:
        return False
    rows = slice(None) if stored.dim() == 1 else [0, -1]
    return torch.equal(stored[rows].float(), loaded[rows])


def _few_experts(shapes: Shapes, count: int | None) -> Iterator[tuple[str, tuple[int, ...]]]:
    for name, shape in shapes.items():
        if not count:
            yield name, shape
        elif (number := expert_number(name)) is not None:
            if number < EXPERTS:
                yield name, shape
        elif shape and shape[axis := expert_axis(shape)] == count and has_row_for_each_expert(name):
            yield name, (*shape[:axis], EXPERTS, *shape[axis + 1 :])
        else:
            yield name, shape


def _random(name: str, shape: tuple[int, ...], random: torch.Generator) -> Tensor:
    """Values that keep the activations near 1. Matrices are in bfloat16, to save memory."""
    if len(shape) < 2 or "norm" in name.lower().rsplit(".", 2)[-2]:
        values = torch.rand(shape, generator=random) + 0.5
        return (values - 1) / 4 if name.endswith("bias") else values
    bound = math.sqrt(3 / shape[-1])
    return torch.empty(shape).uniform_(-bound, bound, generator=random).bfloat16()
