"""Mixtral: an expert's w1 is its gate, w3 its up and w2 its down."""

from typing import Any

from ray_smooth.plan.blocks import Block
from ray_smooth.plan.families import llama
from ray_smooth.plan.mixtures import MoE
from ray_smooth.plan.parts import Norm


def moe(config: Any) -> MoE:
    return MoE(
        module="block_sparse_moe",
        norm=Norm("post_attention_layernorm"),
        router="block_sparse_moe.gate",
        count=config.num_local_experts,
        active=config.num_experts_per_tok,
        size=config.intermediate_size,
        names=("w1", "w3", "w2"),
        renames={"block_sparse_moe": "mlp"},
    )


def blocks(config: Any, index: int) -> list[Block]:
    return [llama.attention(config), moe(config)]


ARCHITECTURE = llama.family(["mixtral"], blocks)
