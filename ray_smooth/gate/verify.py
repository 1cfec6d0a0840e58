"""Gates a checkpoint's layer, and checks that what was written of it is what was gated."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.weights import Weights, all_finite
from ray_smooth.checkpoint.writer import checksum
from ray_smooth.errors import GateError
from ray_smooth.gate import layer as gate
from ray_smooth.gate.groups import GatedLayer
from ray_smooth.plan.site import Layer


def verify_layer(
    layer: Layer, source: Weights, written: Mapping[str, int], folds: Folds, stress: bool
) -> dict[str, float]:
    """Gate one layer's folds, and check that those with a `written` checksum are their rounding.

    The gate takes the folds before rounding, since bfloat16 alone would hide a wrong channel.
    """
    names = source.layer(layer.name)
    gated = GatedLayer(layer, source, names)

    def run(applied: Folds, dtype: torch.dtype) -> gate.Outputs:
        def form(name: str, stored: Tensor) -> Tensor:
            folded = applied.apply(name, stored, dtype)
            if applied is folds and name in folds.edits and dtype == torch.float32:
                _verify_rounding(name, folded.to(stored.dtype), written.get(name))
            return folded

        return gated.run(form, dtype)

    dtypes = {source.dtypes[name] for name in names}
    return gate.worst(gate.check(layer.name, run, folds, dtypes, stress))


def _verify_rounding(name: str, rounded: Tensor, written: int | None) -> None:
    if not all_finite(rounded):
        raise GateError(f"The gate failed: the smoothed {name} holds a NaN or an infinity.")
    if written is not None and written != checksum(rounded):
        raise GateError(f"The gate failed: {name}, as written, is not the rounding of its fold.")
