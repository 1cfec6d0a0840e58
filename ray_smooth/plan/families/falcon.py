"""Falcon: config switches choose the KV heads, the positions and the number of norms."""

from typing import Any

from ray_smooth.plan.blocks import Architecture, Block, Stack
from ray_smooth.plan.families import gpt_neox
from ray_smooth.plan.parts import Norm
from ray_smooth.plan.residual import CENTRED
from ray_smooth.plan.site import Rope


def blocks(config: Any, index: int) -> list[Block]:
    new = config.new_decoder_architecture
    if not config.parallel_attn:
        norms = "input_layernorm", "post_attention_layernorm"
    elif new and config.num_ln_in_parallel_attn != 1:
        norms = "ln_attn", "ln_mlp"
    else:
        norms = "input_layernorm", "input_layernorm"
    kv_heads = (
        config.num_kv_heads if new else 1 if config.multi_query else config.num_attention_heads
    )
    rope = None if config.alibi else Rope(config.head_dim)
    return [
        gpt_neox.attention(config, "self_attention", Norm(norms[0]), kv_heads, rope),
        gpt_neox.mlp(Norm(norms[1]), config.activation),
    ]


ARCHITECTURE = Architecture(
    model_types=["falcon"],
    stacks=[Stack("h", blocks)],
    prefix="transformer",
    residual=CENTRED,
)
