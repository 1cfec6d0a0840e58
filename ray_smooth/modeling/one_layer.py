"""Builds one layer of a checkpoint, with transformers' own class and weight conversion."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ray_smooth.errors import GateError
from ray_smooth.modeling.loading import base_class, quiet
from ray_smooth.plan.site import Layer
from ray_smooth.plan.stacked import restack


def build_layer(
    config: Any,
    layer: Layer,
    tensors: Mapping[str, Tensor],
    needed: Collection[str],
    dtype: torch.dtype,
) -> Any:
    """A model of that one layer and a tiny vocabulary. `tensors` are named as in the checkpoint.

    `config` is the result of `one_layer`. The model must use the `needed` tensors.
    """
    path, used = layer.first, {layer.as_first(name) for name in needed if name in tensors}
    state = {layer.as_first(name): x for name, x in restack(tensors, torch.stack).items()}
    with quiet(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # for the tensors around the layer
        model, report = base_class(config).from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            ignore_mismatched_sizes=True,  # they are reported below
            output_loading_info=True,
        )
    found = {
        "lacks": [n for n in report["missing_keys"] if n.startswith(f"{path}.")],
        "expects other shapes for": [n for n, *_ in report["mismatched_keys"]],
        "does not use": [n for n in report["unexpected_keys"] if n in used],
    }
    for problem, names in found.items():
        if names:
            raise GateError(
                f"transformers cannot build {layer.name}: as {path}, it {problem} {sorted(names)}."
            )
    return model
