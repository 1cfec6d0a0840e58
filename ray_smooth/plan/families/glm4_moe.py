"""GLM-4.5: RoPE pairs the halves of part of each head, and the first layers are dense."""

from typing import Any

from ray_smooth.plan.blocks import Block
from ray_smooth.plan.families import llama, qwen_moe
from ray_smooth.plan.parts import Norm
from ray_smooth.plan.residual import Predictors, Residual


def blocks(config: Any, index: int) -> list[Block]:
    head_norms = {}
    if config.use_qk_norm:
        head_norms = {name: Norm(f"self_attn.{name}") for name in ("q_norm", "k_norm")}
    attention = llama.attention(config, rope=llama.partial_rope(config), **head_norms)
    if index < config.first_k_dense_replace:
        return [attention, llama.mlp()]
    shared = "mlp.shared_experts" if config.n_shared_experts else None
    return [attention, qwen_moe.moe(config, shared=shared)]


ARCHITECTURE = llama.family(["glm4_moe"], blocks, residual=Residual(predictors=Predictors()))
