"""BLOOM: GPT-NeoX's layout without RoPE. The residual may be taken after the norm."""

from typing import Any

from ray_smooth.plan.blocks import POST_NORM, Architecture, Block, Stack
from ray_smooth.plan.families import gpt_neox
from ray_smooth.plan.parts import Norm
from ray_smooth.plan.residual import CENTRED


def blocks(config: Any, index: int) -> list[Block]:
    first, second = (
        POST_NORM if config.apply_residual_connection_post_layernorm else Norm(name)
        for name in ("input_layernorm", "post_attention_layernorm")
    )
    return [
        gpt_neox.attention(config, "self_attention", first, config.n_head, rope=None),
        gpt_neox.mlp(second, "gelu"),
    ]


ARCHITECTURE = Architecture(
    model_types=["bloom"],
    stacks=[Stack("h", blocks)],
    prefix="transformer",
    residual=CENTRED,
)
