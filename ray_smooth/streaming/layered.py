"""A model as a task gets it that walks through all of it, one layer at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from ray_smooth.checkpoint.weights import Weights
from ray_smooth.plan.names import layer_of, stacks_of
from ray_smooth.plan.site import Layer
from ray_smooth.utils.grouping import lists_by_key
from ray_smooth.utils.packed import Packed


@dataclass(frozen=True)
class LayeredModel:
    """Only the index of the layer in use is unpacked. A large model's takes hundreds of MB."""

    layers: Sequence[Layer]
    base: str  # transformers' name for the base model
    head: bool  # whether it gives logits, or else its last hidden states
    ends: Weights  # the tensors outside the layers
    weights: Mapping[str, Weights]  # by the layer's name
    processor: Path | None = None  # the folder that has it, if that is not the model's own

    @classmethod
    def of(cls, weights: Weights, layers: Sequence[Layer], base: str, head: bool) -> Self:
        stacks = stacks_of(layers)
        names = lists_by_key((layer_of(name, stacks), name) for name in weights.shapes)
        inside = {layer: weights.only(own) for layer, own in names.items() if layer}
        return cls(layers, base, head, weights.only(names.get(None, ())), Packed(inside))

    def only(self, layer: Layer) -> Self:
        """For a task that runs this one layer."""
        return replace(self, weights={layer.name: self.weights[layer.name]})

    def read_ends(self, device: torch.device) -> dict[str, torch.Tensor]:
        ends = self.ends.on(device)
        return {name: ends.read(name) for name in ends.dtypes}

    def require_all_finite(self) -> None:
        """Read every tensor, to name one that is not finite."""
        self.ends.require_all_finite()
        for weights in self.weights.values():
            weights.require_all_finite()
