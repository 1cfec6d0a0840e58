"""Finds a model's lists of layers, from its class alone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ray_smooth.errors import SmoothError
from ray_smooth.modeling.loading import model_class, quiet
from ray_smooth.plan.blocks import Stack
from ray_smooth.plan.configs import stack_depth


def empty_model(config: Any) -> Any:
    """The base of a language model, with tensors that have shapes and no values."""
    with quiet(), torch.device("meta"):
        return model_class(config, head=False)._from_config(config)


def find_stacks(base: nn.Module, config: Any) -> list[Stack]:
    """The stacks in the order in which they run. They have no blocks yet."""
    if not config.is_encoder_decoder:
        depth = stack_depth(config)
        return [Stack(_longest(base, "", getattr(config, depth)), _no_blocks, depth)]
    if not hasattr(config, "decoder_layers"):
        raise SmoothError("Its config has no encoder_layers and decoder_layers.")
    encoder = _longest(base, "encoder.", config.encoder_layers)
    decoder = _longest(base, "decoder.", config.decoder_layers)
    return [
        Stack(encoder, _no_blocks, "encoder_layers"),
        Stack(decoder, _no_blocks, "decoder_layers", "target"),
    ]


def _longest(base: nn.Module, start: str, depth: int) -> str:
    """Of the lists of `depth` modules, the one with the most weights."""
    sizes = {
        path: sum(weight.numel() for weight in layers.parameters())
        for path, layers in _lists(base)
        if path.startswith(start) and len(layers) == depth and "vision" not in path
    }
    if not sizes:
        raise SmoothError(f"Its class has no list of {depth} layers.")
    return max(sizes, key=sizes.__getitem__)


def _lists(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.ModuleList]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield path + name, child
        else:
            yield from _lists(child, f"{path}{name}.")


def _no_blocks(config: Any, index: int) -> list[Any]:
    return []
