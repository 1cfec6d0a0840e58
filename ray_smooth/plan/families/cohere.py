"""Cohere: attention and the MLP read one norm, and RoPE pairs neighbours."""

from typing import Any

from ray_smooth.plan.blocks import Block
from ray_smooth.plan.configs import head_dim
from ray_smooth.plan.families import llama
from ray_smooth.plan.parts import Norm
from ray_smooth.plan.residual import CENTRED
from ray_smooth.plan.site import Rope


def blocks(config: Any, index: int) -> list[Block]:
    head_norms = {}
    if config.use_qk_norm:
        head_norms = {name: Norm(f"self_attn.{name}") for name in ("q_norm", "k_norm")}
    rope = Rope(head_dim(config), neighbours=True)
    return [
        llama.attention(config, rope=rope, **head_norms),
        llama.mlp(norm=Norm("input_layernorm")),
    ]


ARCHITECTURE = llama.family(["cohere"], blocks, residual=CENTRED)
