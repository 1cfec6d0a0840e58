"""Runs a model of one layer on a fixed random input, for the gate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ray_smooth.gate.layer import Outputs, observe
from ray_smooth.plan.configs import SHARED_CHOICE, SHARED_KV, borrowed_kv_shape, spreads_positions
from ray_smooth.plan.site import Layer

TOKENS = 48


Basis = Callable[[Tensor], Tensor]  # from the original's residual stream to the model's


def run_layer(model: Any, layer: Layer, first_expert: int, basis: Basis | None = None) -> Outputs:
    with probing(model, layer, basis) as run:
        return observe(model.get_submodule(layer.first), layer, run, first_expert)


@contextmanager
def probing(model: Any, layer: Layer, basis: Basis | None = None) -> Iterator[Callable[[], object]]:
    """Gives a function that runs the model, with the random input in place of its layer's own."""
    config, module = model.config, model.get_submodule(layer.first)
    weight = max(module.parameters(), key=torch.numel)
    random = torch.Generator().manual_seed(layer.index)
    x_BTC, memory_BTC = torch.randn(2, 1, TOKENS, config.hidden_size, generator=random).to(weight)
    x_BTC = basis(x_BTC).to(weight) if basis else x_BTC
    inputs = _inputs(config, weight.device)
    if layer.stream == "target" and config.is_encoder_decoder:
        inputs["encoder_outputs"] = (memory_BTC,)

    def give(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if SHARED_CHOICE in kwargs:
            kwargs[SHARED_CHOICE] = torch.arange(TOKENS).to(x_BTC.device).expand(1, TOKENS, -1)
        if shape := borrowed_kv_shape(config, TOKENS):
            shared = torch.randn((2, *shape), generator=random).to(weight).unbind()
            kwargs[SHARED_KV] = dict.fromkeys(config.layer_types, shared)
        x, usual = x_BTC, args[0] if args else kwargs["hidden_states"]
        if usual.shape != x.shape:  # such as several residual streams
            x = torch.randn(usual.shape, generator=random).to(weight)
        x = x.detach().requires_grad_(torch.is_grad_enabled()).clone()
        return ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})

    with module.register_forward_pre_hook(give, with_kwargs=True):
        yield lambda: model(**inputs, use_cache=False)


def _inputs(config: Any, device: torch.device) -> dict[str, Any]:
    limit = getattr(config, "max_position_embeddings", None) or TOKENS
    ids_BT = torch.ones(1, TOKENS, dtype=torch.long, device=device)
    inputs = {"input_ids": ids_BT, "attention_mask": torch.ones_like(ids_BT)}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids_BT
    elif spreads_positions(config) or limit < TOKENS:
        # RoPE's slow pairs hardly turn between neighbours, and would hide a broken tie.
        inputs["position_ids"] = torch.linspace(0, limit - 1, TOKENS, device=device).long()[None]
    return inputs
