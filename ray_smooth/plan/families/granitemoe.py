"""Granite MoE: Mixtral's layer, with all the experts stored in two 3-D tensors."""

from typing import Any

from ray_smooth.plan.blocks import Block
from ray_smooth.plan.families import llama
from ray_smooth.plan.mixtures import MoE
from ray_smooth.plan.parts import Norm


def blocks(config: Any, index: int) -> list[Block]:
    moe = MoE(
        module="block_sparse_moe",
        norm=Norm("post_attention_layernorm"),
        router="block_sparse_moe.router.layer",
        count=config.num_local_experts,
        active=config.num_experts_per_tok,
        size=config.intermediate_size,
        stacked=("input_linear.weight", "output_linear.weight"),
        renames={"block_sparse_moe.router.layer": "block_sparse_moe.router"},
    )
    return [llama.attention(config), moe]


ARCHITECTURE = llama.family(["granitemoe"], blocks)
