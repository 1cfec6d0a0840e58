"""Qwen3: q and k pass through norms that all heads share."""

from typing import Any

from ray_smooth.plan.blocks import Attention, Block
from ray_smooth.plan.families import llama
from ray_smooth.plan.parts import Norm


def attention(config: Any) -> Attention:
    return llama.attention(config, q_norm=Norm("self_attn.q_norm"), k_norm=Norm("self_attn.k_norm"))


def blocks(config: Any, index: int) -> list[Block]:
    return [attention(config), llama.mlp()]


ARCHITECTURE = llama.family(["qwen3", "qwen3_vl_text"], blocks)
