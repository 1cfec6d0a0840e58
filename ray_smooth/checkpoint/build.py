"""Builds one layer of a checkpoint, with transformers' own class and weight conversion."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ray_smooth.errors import GateError
from ray_smooth.hf import base_class, quiet
from ray_smooth.plan.site import Layer
from ray_smooth.plan.stacked import whole_name

_VOCABULARY = 8
_DEPTHS = ("num_hidden_layers", "encoder_layers", "decoder_layers")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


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
    path = f"{layer.stack}.0"
    state = {path + name.removeprefix(layer.name): x for name, x in _restacked(tensors).items()}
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
        "does not use": [
            n for n in report["unexpected_keys"] if layer.name + n.removeprefix(path) in needed
        ],
    }
    for problem, names in found.items():
        if names:
            raise GateError(
                f"transformers cannot build {layer.name}: as {path}, it {problem} {sorted(names)}."
            )
    return model


def _restacked(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    whole = {}
    parts: dict[str, dict[int, Tensor]] = {}
    for name, tensor in tensors.items():
        stored, expert = whole_name(name)
        if expert is None:
            whole[name] = tensor
        else:
            parts.setdefault(stored, {})[expert] = tensor
    return whole | {n: torch.stack([some[e] for e in sorted(some)]) for n, some in parts.items()}


def some_layers(config: Any, indices: range) -> Any:
    """A copy of a language model's config that has only these layers, one at most."""
    small = copy.deepcopy(config)
    for name, value in vars(config).items():
        if name == "mlp_only_layers":
            setattr(small, name, [0 for index in indices if index in value])
        elif name == "decoder_sparse_step":
            setattr(small, name, 2 if (indices.start + 1) % value else 1)
        elif name == "first_k_dense_replace":
            setattr(small, name, int(indices.start < value))
        elif _by_layer(name, value, config) and indices.stop <= len(value):
            setattr(small, name, value[indices.start : indices.stop])
    for name in _DEPTHS:
        if hasattr(small, name):
            setattr(small, name, len(indices))
    return small


def _by_layer(name: str, value: Any, config: Any) -> bool:
    listed = isinstance(value, list) and not name.endswith(("_token_id", "architectures"))
    return listed and len(value) == config.num_hidden_layers


def one_layer(config: Any, index: int, experts: int | None = None) -> Any:
    """The config for `build_layer`, with fewer `experts` if they come in groups."""
    small = some_layers(config, range(index, index + 1))
    for name, value in vars(config).items():
        if name.endswith("_token_id") and value is not None:
            setattr(small, name, 0)
    small.vocab_size = _VOCABULARY
    if experts is not None:
        changes = dict.fromkeys(_EXPERT_COUNTS, experts)
        for name, value in (
            changes | {"num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
        ).items():
            if hasattr(small, name):
                setattr(small, name, value)
    return small
