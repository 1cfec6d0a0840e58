"""Runs a model of one layer on a fixed random input, for the gate."""

from typing import Any

import torch

from ray_smooth.plan.site import Layer
from ray_smooth.quality.gate import Outputs, observe

_TOKENS = 48


def run_layer(model: Any, layer: Layer, first_expert: int) -> Outputs:
    config, module = model.config, model.get_submodule(layer.first)
    weight = max(module.parameters(), key=torch.numel)
    random = torch.Generator().manual_seed(layer.index)
    x_BTC, memory_BTC = torch.randn(2, 1, _TOKENS, config.hidden_size, generator=random).to(weight)
    inputs = _inputs(config, weight.device)
    if layer.stream == "target" and config.is_encoder_decoder:
        inputs["encoder_outputs"] = (memory_BTC,)

    def give(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "prev_topk_indices" in kwargs:  # for a layer that shares an earlier one's indexer
            kwargs["prev_topk_indices"] = (
                torch.arange(_TOKENS).to(x_BTC.device).expand(1, _TOKENS, -1)
            )
        if getattr(config, "num_kv_shared_layers", 0):  # it reads an earlier layer's k and v
            shape = 2, 1, config.num_key_value_heads, _TOKENS, config.head_dim
            shared = torch.randn(shape, generator=random).to(weight).unbind()
            kwargs["shared_kv_states"] = dict.fromkeys(config.layer_types, shared)
        return (x_BTC, *args[1:]), kwargs

    with module.register_forward_pre_hook(give, with_kwargs=True):
        return observe(module, layer, lambda: model(**inputs, use_cache=False), first_expert)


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
