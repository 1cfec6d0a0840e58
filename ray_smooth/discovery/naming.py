"""Gives a discovered fold the name of the built-in applier that it resembles."""

import re
from collections.abc import Sequence
from posixpath import commonpath
from typing import Any

from ray_smooth.discovery.trace import Call

# Each kind of block: what its class or its path is called, and the appliers of its two ends.
_BLOCKS = (
    ("delta|linear_?att", "ln_to_delta", "delta_out"),
    ("mamba", "ln_to_mamba", "mamba_out"),
    ("att(n|ention)|mla$", "ln_to_qkv", "vo"),
)
_LATENTS = {"q_b": "q_latent", "wq_b": "q_latent", "kv_b": "kv_latent", "wkv_b": "kv_latent"}


def block_of(modules: Sequence[str]) -> str:
    """The innermost module that holds all of these, or else the one that holds the first."""
    parents = [module.rpartition(".")[0].replace(".", "/") for module in modules]
    return (commonpath(parents) or parents[0]).replace("/", ".")


def applier_of(
    layer: Any, source: Call, readers: Sequence[Call], gated: bool, ends_block: bool
) -> str | None:
    """The applier's name, or None if no built-in one fits.

    `gated` says that the source's input also feeds other rows than those of the fold, and
    `ends_block` that the readers are the last matrices of their block.
    """
    first, last = _appliers(layer, readers[0].name)
    for reader in readers:
        if latent := _LATENTS.get(reader.name.rpartition(".")[2].removesuffix("_proj")):
            return latent if source.is_norm else None
    if not source.is_norm:
        if source.output is not None and readers[0].reads(source.output):
            return None  # two halves of a matrix of low rank
        return last or ("down" if gated else "relu_bridge")
    inside = source.name.startswith(f"{block_of([readers[0].name])}.")
    return (last or "down") if inside and ends_block else first


def in_attention(layer: Any, module: str) -> bool:
    return _appliers(layer, module)[0] == "ln_to_qkv"


def _appliers(layer: Any, reader: str) -> tuple[str, str | None]:
    path = reader.split(".")[:-1]
    for depth in range(1, len(path) + 1):
        name = ".".join(path[:depth])
        words = f"{path[depth - 1]} {type(layer.get_submodule(name)).__name__}".lower()
        for pattern, first, last in _BLOCKS:
            if re.search(pattern, words):
                return first, last
    return "ln_to_mlp", None
