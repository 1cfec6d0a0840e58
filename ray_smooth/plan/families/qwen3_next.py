"""Qwen3-Next and Qwen3.5: delta nets between gated attention layers, and norms of 1 + w."""

from typing import Any

from ray_smooth.plan.blocks import Block
from ray_smooth.plan.configs import layer_type
from ray_smooth.plan.families import llama, qwen_moe
from ray_smooth.plan.mixers import DeltaNet
from ray_smooth.plan.parts import Linear, Norm
from ray_smooth.plan.residual import Predictors, Residual
from ray_smooth.plan.site import Span

_FIRST, _SECOND = Norm("input_layernorm", 1.0), Norm("post_attention_layernorm", 1.0)
_PREDICTORS = Predictors(
    owner="mtp",
    embedding_norm=Norm("pre_fc_norm_embedding", 1.0),
    hidden_norm=Norm("pre_fc_norm_hidden", 1.0),
    join="fc",
    last_norm=Norm("norm", 1.0),
)


def attention(config: Any) -> Block:
    """Each head's rows of q_proj are its queries, and then a gate on its output."""
    size = config.head_dim
    return llama.attention(
        config,
        norm=_FIRST,
        q=Linear("self_attn.q_proj", Span(0, size, config.num_attention_heads, 2 * size)),
        rope=llama.partial_rope(config),
        gated=True,
        **{name: Norm(f"self_attn.{name}", 1.0) for name in ("q_norm", "k_norm")},
    )


def delta_net(config: Any) -> Block:
    fused = config.model_type == "qwen3_next"
    return DeltaNet(
        module="linear_attn",
        norm=_FIRST,
        inputs=["in_proj_qkvz"] if fused else ["in_proj_qkv", "in_proj_z"],
        gates=["in_proj_ba"] if fused else ["in_proj_b", "in_proj_a"],
        head_dim=config.linear_value_head_dim,
    )


def blocks(config: Any, index: int) -> list[Block]:
    mixers = {"full_attention": attention, "linear_attention": delta_net}
    mixer = mixers[layer_type(config, "layer_types", index, mixers)](config)
    dense = config.model_type == "qwen3_5_text"
    if config.model_type == "qwen3_next":
        dense = qwen_moe.is_dense(config, index)
    if dense:
        return [mixer, llama.mlp(norm=_SECOND)]
    return [mixer, qwen_moe.moe(config, norm=_SECOND, **qwen_moe.SHARED)]


ARCHITECTURE = llama.family(
    ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"],
    blocks,
    vllm=llama.FUSED_IN_VLLM | {"linear_attn.in_proj_qkv": "linear_attn.in_proj_qkvz"},
    residual=Residual(norm=Norm("norm", 1.0), predictors=_PREDICTORS),
)
