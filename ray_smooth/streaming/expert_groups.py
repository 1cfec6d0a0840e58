"""Runs a layer's experts a few at a time, for a layer that no device could hold."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ray_smooth.checkpoint.weights import Weights
from ray_smooth.plan.experts import expert_of
from ray_smooth.plan.site import Layer
from ray_smooth.utils.patching import replaced


class LayerOnDisk(Mapping[str, Tensor]):
    """A layer's tensors. Its experts' are read whenever they are asked for, and are not kept."""

    def __init__(self, weights: Weights, layer: Layer) -> None:
        self._weights, self._names = weights, weights.layer(layer.name)
        shared = (name for name in self._names if expert_of(name, layer.experts) is None)
        self.shared = {name: weights.read(name) for name in shared}

    def __getitem__(self, name: str) -> Tensor:
        return self.shared[name] if name in self.shared else self._weights.read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def run_in_groups(
    experts: Any,
    forward: Callable[..., Tensor],
    groups: Iterable[range],
    load: Callable[[range], None],
    x_TH: Tensor,
    chosen_TK: Tensor,
    weights_TK: Tensor,
) -> Tensor:
    """Stands in for the `forward` of transformers' experts. `load` puts a group's weights there."""

    def run(group: range, x_SH: Tensor, chosen_S1: Tensor, weights_S1: Tensor) -> Tensor:
        load(group)
        with replaced(experts, "num_experts", len(group)):
            return forward(x_SH, chosen_S1 - group.start, weights_S1).to(x_TH.dtype)

    y_TKH = x_TH.new_zeros((*chosen_TK.shape, x_TH.shape[1]))
    for group in groups:
        places = torch.where((chosen_TK >= group.start) & (chosen_TK < group.stop))
        if len(places[0]):
            routed = x_TH[places[0]], chosen_TK[places][:, None], weights_TK[places][:, None]
            # A backward pass loads the group again, so that no graph holds every expert.
            y_TKH[places] = checkpoint(run, group, *routed, use_reentrant=False)
    return y_TKH.sum(1)
