"""A checkpoint for a task that goes through the whole model, one layer at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from ray_smooth.checkpoint.weights import Weights
from ray_smooth.plan.names import layer_of, stacks_of
from ray_smooth.plan.site import Layer
from ray_smooth.utils.packed import Packed


@dataclass(frozen=True)
class LayeredWeights:
    """Only the index of the layer in use is unpacked. A large model's takes hundreds of MB."""

    ends: Weights  # the tensors outside the layers
    layers: Mapping[str, Weights]  # by the layer's name

    @classmethod
    def of(cls, weights: Weights, layers: Iterable[Layer]) -> Self:
        stacks = stacks_of(layers)
        names: dict[str | None, list[str]] = {}
        for name in weights.shapes:
            names.setdefault(layer_of(name, stacks), []).append(name)
        inside = {layer: weights.only(own) for layer, own in names.items() if layer}
        return cls(weights.only(names.get(None, ())), Packed(inside))

    def require_all_finite(self) -> None:
        """Read every tensor, to name one that is not finite."""
        self.ends.require_all_finite()
        for weights in self.layers.values():
            weights.require_all_finite()
