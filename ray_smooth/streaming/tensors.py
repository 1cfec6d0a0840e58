"""A layer's tensors, decoded on the device of its weights."""

import math
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from ray_smooth.checkpoint.weights import Weights
from ray_smooth.plan.experts import expert_of, in_groups, is_held_whole
from ray_smooth.plan.site import Layer
from ray_smooth.plan.sizes import is_roomy
from ray_smooth.utils.devices import kind_of, memory_of


class LayerTensors(Mapping[str, Tensor]):
    """If there are `groups` of experts, those are decoded whenever they are asked for.

    Each group has the names of its own tensors. All other tensors are decoded once, and `kept`.
    """

    def __init__(self, weights: Weights, layer: Layer, names: Sequence[str], grouped: bool) -> None:
        self.weights, self._names = weights, names
        self.groups: dict[range, list[str]] = {}
        if layer.experts and grouped:
            names = [name for name in names if expert_of(name, layer.experts) is None]
            roomy = is_roomy(kind_of(weights.device), memory_of(weights.device))
            found = in_groups(self._names, layer.experts, weights.shapes, roomy)
            self.groups = {kept: [n for n in some if n not in names] for some, kept in found}
        self.kept = {name: weights.read(name) for name in names}

    @classmethod
    def to_run(cls, weights: Weights, layer: Layer) -> "LayerTensors":
        """For a walk, which takes experts in groups only if they are very many."""
        names = weights.layer(layer.name)
        routed = (name for name in names if expert_of(name, layer.experts) is not None)
        elements = sum(math.prod(weights.shapes[name]) for name in routed)
        return cls(weights, layer, names, grouped=not is_held_whole(elements))

    def __getitem__(self, name: str) -> Tensor:
        return self.kept[name] if name in self.kept else self.weights.read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
