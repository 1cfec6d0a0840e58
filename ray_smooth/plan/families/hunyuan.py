"""Hunyuan V1, dense or with experts. Its q and k norms come after RoPE, so no pairs are tied."""

from typing import Any

from ray_smooth.plan.blocks import Block
from ray_smooth.plan.families import llama
from ray_smooth.plan.mixtures import MoE
from ray_smooth.plan.parts import Norm


def blocks(config: Any, index: int) -> list[Block]:
    q_norm, k_norm = Norm("self_attn.query_layernorm"), Norm("self_attn.key_layernorm")
    attention = llama.attention(config, rope=None, q_norm=q_norm, k_norm=k_norm)
    if config.model_type == "hunyuan_v1_dense":
        return [attention, llama.mlp()]
    moe = MoE(
        module="mlp",
        norm=Norm("post_attention_layernorm"),
        router="mlp.gate.wg",
        count=config.num_experts,
        active=config.moe_topk if isinstance(config.moe_topk, int) else config.moe_topk[index],
        size=config.intermediate_size,
        shared="mlp.shared_mlp",
    )
    return [attention, moe]


ARCHITECTURE = llama.family(["hunyuan_v1_dense", "hunyuan_v1_moe"], blocks)
