"""Gemma 1 to 3: every norm multiplies by 1 + w."""

from typing import Any

from ray_smooth.plan.blocks import Block
from ray_smooth.plan.families import llama
from ray_smooth.plan.parts import Norm
from ray_smooth.plan.residual import Residual


def blocks(config: Any, index: int) -> list[Block]:
    head_norms = {}
    if config.model_type == "gemma3_text":
        head_norms = {name: Norm(f"self_attn.{name}", 1.0) for name in ("q_norm", "k_norm")}
    # From Gemma 2 on, post_attention_layernorm normalizes the output of the attention.
    first = config.model_type == "gemma"
    mlp_norm = "post_attention_layernorm" if first else "pre_feedforward_layernorm"
    return [
        llama.attention(config, norm=Norm("input_layernorm", 1.0), **head_norms),
        llama.mlp(norm=Norm(mlp_norm, 1.0)),
    ]


ARCHITECTURE = llama.family(["gemma"], blocks, residual=Residual(norm=Norm("norm", 1.0)))
