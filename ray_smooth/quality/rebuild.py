"""Builds and runs one layer of a checkpoint, with transformers' own loading code."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_MAPPING

from ray_smooth.errors import GateError
from ray_smooth.hf import quiet
from ray_smooth.plan.site import Layer
from ray_smooth.quality.gate import Outputs, observe

_TOKENS = 48
_VOCABULARY = 8
_DEPTHS = ("num_hidden_layers", "encoder_layers", "decoder_layers")


def run_layer(
    config: Any,
    layer: Layer,
    tensors: Mapping[str, Tensor],
    changed: Collection[str],
    dtype: torch.dtype,
    device: torch.device,
) -> Outputs:
    """The layer's outputs on a fixed random input. `tensors` are named as in the checkpoint."""
    path = f"{layer.stack}.0"
    state = {path + name.removeprefix(layer.name): tensor for name, tensor in tensors.items()}
    small = _one_layer(config, layer.index)
    kind: Any = MODEL_MAPPING[type(small)]
    with quiet(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # for the tensors around the layer
        model, report = kind.from_pretrained(
            None,
            config=small,
            state_dict=state,
            dtype=dtype,
            attn_implementation="eager",
            output_loading_info=True,
        )
    missing = [name for name in report["missing_keys"] if name.startswith(f"{path}.")]
    unused = [
        name
        for name in report["unexpected_keys"]
        if layer.name + name.removeprefix(path) in changed
    ]
    if missing or unused:
        problem = f"lacks {sorted(missing)}" if missing else f"does not use {sorted(unused)}"
        raise GateError(f"The gate cannot check {layer.name}: built as {path}, it {problem}.")

    module = model.to(device).get_submodule(path)
    random = torch.Generator().manual_seed(layer.index)
    x_BTC, memory_BTC = torch.randn(2, 1, _TOKENS, small.hidden_size, generator=random).to(
        device, dtype
    )
    module.register_forward_pre_hook(lambda _, args: (x_BTC, *args[1:]))
    inputs = _inputs(small, device)
    if layer.stack.startswith("decoder") and small.is_encoder_decoder:
        inputs["encoder_outputs"] = (memory_BTC,)
    return observe(module, layer.outputs, lambda: model(**inputs, use_cache=False))


def _one_layer(config: Any, index: int) -> Any:
    small = copy.deepcopy(config)
    for name, value in vars(config).items():
        if name.endswith("_token_id"):
            setattr(small, name, None if value is None else 0)
        elif isinstance(value, list) and len(value) == config.num_hidden_layers:
            setattr(
                small, name, value[index : index + 1] or value
            )  # it has an entry for each layer
    for name in _DEPTHS:
        if hasattr(small, name):
            setattr(small, name, 1)
    small.vocab_size = _VOCABULARY
    return small


def _inputs(config: Any, device: torch.device) -> dict[str, Any]:
    limit = getattr(config, "max_position_embeddings", None) or _TOKENS
    ids_BT = torch.ones(1, _TOKENS, dtype=torch.long, device=device)
    inputs = {"input_ids": ids_BT, "attention_mask": torch.ones_like(ids_BT)}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids_BT
    elif getattr(config, "rope_parameters", None) or limit < _TOKENS:
        # RoPE's slow pairs hardly turn between neighbours, and would hide a broken tie.
        inputs["position_ids"] = torch.linspace(0, limit - 1, _TOKENS, device=device).long()[None]
    return inputs
