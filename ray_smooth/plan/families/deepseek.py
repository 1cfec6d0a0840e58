"""DeepSeek V2 to V3.2, Kimi K2 and the GLMs that follow them: latent attention, then experts."""

from typing import Any

from ray_smooth.plan.blocks import Architecture, Block, Stack
from ray_smooth.plan.configs import layer_type
from ray_smooth.plan.families import llama, qwen_moe
from ray_smooth.plan.mixers import Indexer, LatentAttention
from ray_smooth.plan.parts import Norm
from ray_smooth.plan.residual import Predictors, Residual
from ray_smooth.plan.site import Rope


def _indexer(config: Any, index: int) -> Indexer | None:
    if not hasattr(config, "index_topk"):
        return None
    kinds = "full", "shared"  # a shared layer takes the choice of the one before it
    if (
        hasattr(config, "indexer_types")
        and layer_type(config, "indexer_types", index, kinds) != "full"
    ):
        return None
    rope = Rope(config.qk_rope_head_dim, neighbours=config.model_type == "glm_moe_dsa")
    return Indexer(config.index_head_dim, rope)


def blocks(config: Any, index: int) -> list[Block]:
    attention = LatentAttention(
        module="self_attn",
        norm=Norm("input_layernorm"),
        heads=config.num_attention_heads,
        key_size=config.qk_nope_head_dim,
        value_size=config.v_head_dim,
        q_latent=config.q_lora_rank is not None,
        indexer=_indexer(config, index),
    )
    if hasattr(type(config), "mlp_layer_types"):
        dense = layer_type(config, "mlp_layer_types", index, ("dense", "sparse")) == "dense"
    else:
        dense = index < config.first_k_dense_replace
    return [attention, llama.mlp() if dense else qwen_moe.moe(config, shared="mlp.shared_experts")]


ARCHITECTURE = Architecture(
    model_types=["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"],
    stacks=[Stack("layers", blocks)],
    vllm={"self_attn.q_a_proj": "self_attn.fused_qkv_a_proj", "mlp.gate_proj": "mlp.gate_up_proj"},
    residual=Residual(predictors=Predictors()),
)
