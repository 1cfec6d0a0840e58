"""DeepSeek V2 to V3.2, Kimi K2 and the GLMs that follow them: latent attention, then experts."""

from typing import Any

from ray_smooth.plan.blocks import Architecture, Block, Stack
from ray_smooth.plan.configs import layer_type
from ray_smooth.plan.families import llama, qwen_moe
from ray_smooth.plan.mixers import LatentAttention
from ray_smooth.plan.parts import Norm


def blocks(config: Any, index: int) -> list[Block]:
    indexer = hasattr(config, "index_topk")
    if hasattr(config, "indexer_types"):  # a shared layer takes the choice of the one before it
        indexer = layer_type(config, "indexer_types", index, ("full", "shared")) == "full"
    attention = LatentAttention(
        module="self_attn",
        norm=Norm("input_layernorm"),
        heads=config.num_attention_heads,
        key_size=config.qk_nope_head_dim,
        value_size=config.v_head_dim,
        q_latent=config.q_lora_rank is not None,
        indexer=indexer,
    )
    if hasattr(type(config), "mlp_layer_types"):
        dense = layer_type(config, "mlp_layer_types", index, ("dense", "sparse")) == "dense"
    else:
        dense = index < config.first_k_dense_replace
    return [attention, llama.mlp() if dense else qwen_moe.moe(config, shared="mlp.shared_experts")]


ARCHITECTURE = Architecture(
    model_types=["deepseek_v2", "deepseek_v3", "glm4_moe_lite"],
    stacks=[Stack("layers", blocks)],
    vllm={"self_attn.q_a_proj": "self_attn.fused_qkv_a_proj", "mlp.gate_proj": "mlp.gate_up_proj"},
)
