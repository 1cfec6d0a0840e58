"""Checks a written checkpoint against its original."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.weights import Weights, all_finite
from ray_smooth.errors import GateError
from ray_smooth.gate import layer as gate
from ray_smooth.gate.probe import Basis, run_layer
from ray_smooth.modeling.loading import load_config
from ray_smooth.modeling.one_layer import build_layer
from ray_smooth.plan.configs import language_config, one_layer
from ray_smooth.plan.experts import in_groups, renumbered
from ray_smooth.plan.site import Layer
from ray_smooth.streaming.model import Values


def verify_layer(
    layer: Layer,
    source: Weights,
    written: Shards | None,
    folds: Folds,
    stress: bool,
    device: torch.device,
) -> dict[str, float]:
    """Gate one layer's folds, and check that the files hold their rounding.

    The gate takes the folds before rounding, since bfloat16 alone would hide a wrong channel.
    """

    def check(group: LayerGroup) -> dict[str, float]:
        def run(applied: Folds, dtype: torch.dtype) -> gate.Outputs:
            def form(name: str, stored: Tensor) -> Tensor:
                folded = applied.apply(name, stored, dtype)
                if applied is folds and name in folds.edits and dtype == torch.float32:
                    _verify_rounding(name, folded.to(stored.dtype), written)
                return folded

            return group.run(form, dtype, device)

        stored_dtypes = {tensor.dtype for tensor in group.tensors.values()}
        return gate.check(layer.name, run, folds, stored_dtypes, stress)

    return gate.worst(map(check, layer_groups(layer, source, source.layer(layer.name))))


@dataclass(frozen=True)
class LayerGroup:
    """A layer with a few of its experts. All of a large layer's would not fit in memory."""

    layer: Layer
    config: Any  # of a model that has only this group
    tensors: Mapping[str, Tensor]
    experts: range | None

    def run(
        self, form: Values, dtype: torch.dtype, device: torch.device, basis: Basis | None = None
    ) -> gate.Outputs:
        """Its outputs on the probe, with what `form` makes of each tensor."""
        layer, experts = self.layer, self.experts
        tensors = {name: form(name, stored).to(dtype) for name, stored in self.tensors.items()}
        if layer.experts and experts:
            tensors = renumbered(tensors, layer.experts, experts)
        model = build_layer(self.config, layer, tensors, dtype).to(device)
        return run_layer(model, layer, experts.start if experts else 0, basis)


def layer_groups(layer: Layer, source: Weights, names: Sequence[str]) -> Iterator[LayerGroup]:
    config = language_config(load_config(source.folder, source.trusted))
    groups = in_groups(names, layer.experts, source.shapes) if layer.experts else [(names, None)]
    for some, experts in groups:
        small = one_layer(config, layer.index, None if experts is None else len(experts))
        yield LayerGroup(layer, small, {name: source.read(name) for name in some}, experts)


def _verify_rounding(name: str, rounded: Tensor, written: Shards | None) -> None:
    as_computed = written is None or written.holds(name, rounded)
    stored = rounded if written is None or as_computed else Weights(written).read(name)
    if not all_finite(stored):
        raise GateError(f"The gate failed: the smoothed {name} holds a NaN or an infinity.")
    if not as_computed:
        raise GateError(f"The gate failed: {name}, as written, is not the rounding of its fold.")


def verify_copies(source: Shards, written: Shards, names: Sequence[str]) -> None:
    for name in names:
        if not written.is_copy(name, source):
            raise GateError(f"The gate failed: {name} should be an exact copy, and is not.")


def verify_written(written: Shards, expected: Mapping[str, Tensor]) -> None:
    for name, values in expected.items():
        if not written.holds(name, values):
            raise GateError(f"The gate failed: the exported {name} is not what was computed.")
