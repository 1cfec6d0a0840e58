"""Qwen2-MoE, whose shared expert has a gate of its own, and Qwen3-MoE. Layers may be dense."""

from typing import Any

from ray_smooth.plan.blocks import Block
from ray_smooth.plan.families import llama, qwen3
from ray_smooth.plan.mixtures import MoE
from ray_smooth.plan.parts import Norm

SHARED = {"shared": "mlp.shared_expert", "shared_gate": "mlp.shared_expert_gate"}


def moe(config: Any, **changes: Any) -> MoE:
    qwen = {
        "module": "mlp",
        "norm": Norm("post_attention_layernorm"),
        "router": "mlp.gate",
        "count": getattr(config, "n_routed_experts", None) or config.num_experts,
        "active": config.num_experts_per_tok,
        "size": config.moe_intermediate_size,
    }
    return MoE(**qwen | changes)


def is_dense(config: Any, index: int) -> bool:
    skipped = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
    return bool(skipped or not config.num_experts)


def blocks(config: Any, index: int) -> list[Block]:
    second = config.model_type == "qwen2_moe"
    attention = llama.attention(config) if second else qwen3.attention(config)
    if is_dense(config, index):
        return [attention, llama.mlp()]
    return [attention, moe(config, **SHARED if second else {})]


ARCHITECTURE = llama.family(["qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text"], blocks)
