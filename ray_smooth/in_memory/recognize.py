"""Finds the architecture of a module in memory."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torch import nn

from ray_smooth.errors import SmoothError
from ray_smooth.in_memory.observe import is_transformers
from ray_smooth.plan.blocks import POST_NORM, Architecture, Block, NoNorm, Stack
from ray_smooth.plan.configs import language_config
from ray_smooth.plan.families import fairseq, find_architecture, load_architecture
from ray_smooth.plan.layout import Layout, lay_out

_FAIRSEQ = (
    "self_attn",
    "self_attn_layer_norm",
    "fc1",
    "fc2",
    "final_layer_norm",
    "normalize_before",
)

# Norms that some fairseq options put between the two sides of a fold.
_INNER_NORMS = ("ffn_layernorm", "attn_ln", "c_attn")


def layout_of(module: nn.Module, file: str | None) -> Layout:
    shapes = {name: tuple(p.shape) for name, p in module.named_parameters(remove_duplicate=False)}
    config: Any = getattr(module, "config", None)
    if is_transformers(module):
        return lay_out(find_architecture(config, file), language_config(config), shapes)
    if file is not None:
        return lay_out(load_architecture(file), config or module, shapes)

    stacks, depths = [], {}
    for path, layers in module.named_modules():
        if (
            isinstance(layers, nn.ModuleList | nn.Sequential)
            and len(layers)
            and all(map(_like_fairseq, layers))
        ):
            decoder = getattr(layers[0], "encoder_attn", None) is not None
            blocks = [_blocks(layer) for layer in layers]
            stack = Stack(path, lambda _, index, blocks=blocks: blocks[index], depth=path)  # type: ignore[misc]
            stacks.append(replace(stack, stream="target") if decoder else stack)
            depths[path] = len(layers)
    if not stacks or not stacks[0].path:
        raise SmoothError(
            f"{type(module).__name__} is not a transformers model, and has no attribute that is a "
            f"list of layers with {', '.join(_FAIRSEQ)}. Name an architecture file in the config."
        )
    architecture = Architecture(model_types=[], stacks=stacks, vllm=None)
    layout = lay_out(architecture, SimpleNamespace(**depths), shapes)
    nested = all(stack.path.startswith(layout.base) for stack in stacks)
    return replace(layout, prefix=layout.base) if nested else layout


def _like_fairseq(layer: nn.Module) -> bool:
    return all(hasattr(layer, name) for name in _FAIRSEQ)


def _blocks(layer: Any) -> list[Block]:
    if inner := [name for name in _INNER_NORMS if getattr(layer, name, None) is not None]:
        raise SmoothError(f"These layers have {inner[0]}. Describe them in an architecture file.")
    no_norm: NoNorm | None = None if layer.normalize_before else POST_NORM
    names = [
        name for name in ("self_attn", "encoder_attn") if getattr(layer, name, None) is not None
    ]
    attentions = [
        fairseq.attention(name, getattr(layer, name).num_heads, no_norm) for name in names
    ]
    function = getattr(layer, "activation_fn", None)
    activation = getattr(function, "__name__", type(function).__name__).lower()
    return [*attentions, fairseq.mlp(activation, no_norm)]
