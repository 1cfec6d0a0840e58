"""Sees the input of each expert's down projection, which exists only inside a fused kernel."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ray_smooth.errors import SmoothError
from ray_smooth.modeling.experts import activations
from ray_smooth.stats.experts import RoutedRows
from ray_smooth.utils.patching import replaced, watched

Feed = Callable[[RoutedRows], None]


def _gated(function: Callable[[Tensor], Tensor], both_SO: Tensor) -> Tensor:
    gate_SC, up_SC = both_SO.chunk(2, -1)
    return function(gate_SC).mul_(up_SC)


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": partial(_gated, functional.silu),
    "gelu": partial(_gated, functional.gelu),
    "gelu_tanh": partial(_gated, partial(functional.gelu, approximate="tanh")),
    "relu2_no_mul": lambda up_SC: up_SC.relu().square_(),
}


def routed_experts(runner: Any, name: str) -> Any:
    """The module that holds a layer's experts, unless it runs them where no tap can see."""
    if (layer := getattr(runner, "routed_experts", None)) is None:
        raise SmoothError(f"vLLM does not run {name} as fused experts. Use engine=transformers.")
    if layer.moe_config.use_ep:
        raise SmoothError(f"vLLM spread {name} by expert parallelism, which is not supported.")
    if layer.quant_method.is_monolithic:
        raise SmoothError(
            f"vLLM runs {name} in a monolithic kernel, which hides the routing. "
            "Remove moe_backend from engine.vllm_args."
        )
    return layer


def runs_on_triton(layer: Any) -> bool:
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    kernel = getattr(layer.quant_method.moe_kernel, "fused_experts", None)
    return type(kernel) is TritonExperts  # its subclasses and others lay their rows out differently


@contextmanager
def kernel_tap(layer: Any, feed: Feed) -> Iterator[None]:
    """Read the Triton kernel's activation, which has a row for each token and slot."""
    kernel = layer.quant_method.moe_kernel.fused_experts
    chosen: list[Tensor] = []
    activate = kernel.activation
    width = layer.moe_config.intermediate_size_per_partition_unpadded

    def activation(kind: Any, output: Tensor, *args: Any, **kwargs: Any) -> None:
        activate(kind, output, *args, **kwargs)
        experts_TK = chosen.pop()
        tokens_S = torch.arange(experts_TK.numel(), device=output.device) // experts_TK.shape[1]
        feed(RoutedRows(output[:, :width], experts_TK.flatten(), tokens_S))

    with (
        _on_routing(layer, lambda _, __, experts_TK: chosen.append(experts_TK)),
        replaced(kernel, "activation", activation),
    ):
        yield


def recomputed_tap(layer: Any, gate_up_EOH: Tensor, feed: Feed) -> AbstractContextManager[None]:
    """Compute the activation again, from this rank's rows. A back end may have repacked its own."""
    name = layer.activation.value
    if name not in _ACTIVATIONS:
        raise SmoothError(f"Cannot recompute the experts' {name}. Use engine=transformers.")

    def look(x_TH: Tensor, weights_TK: Tensor, experts_TK: Tensor) -> None:
        x_TH = x_TH[:, : gate_up_EOH.shape[2]]  # a back end may pad it
        if layer.apply_router_weight_on_input:  # then each token has one expert
            x_TH = x_TH * weights_TK.to(x_TH.dtype)
        feed(
            activations(x_TH, experts_TK, gate_up_EOH.to(x_TH.device), None, _ACTIVATIONS[name])[0]
        )

    return _on_routing(layer, look)


def _on_routing(layer: Any, look: Callable[..., None]) -> AbstractContextManager[None]:
    def arguments(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> None:
        look(x, topk_weights, topk_ids)

    return replaced(layer, "forward_modular", watched(layer.forward_modular, arguments))
