"""Qwen3: q and k pass through norms that all heads share."""

from typing import Any

from ray_smooth.plan.blocks import Architecture, Attention, Block, Stack
from ray_smooth.plan.families import llama
from ray_smooth.plan.parts import Norm
from ray_smooth.plan.residual import Residual


def attention(config: Any) -> Attention:
    return llama.attention(config, q_norm=Norm("self_attn.q_norm"), k_norm=Norm("self_attn.k_norm"))


def blocks(config: Any, index: int) -> list[Block]:
    return [attention(config), llama.mlp()]


ARCHITECTURE = Architecture(
    model_types=["qwen3", "qwen3_vl_text"],
    stacks=[Stack("layers", blocks)],
    vllm=llama.FUSED_IN_VLLM,
    residual=Residual(),
)
