"""OPT: fairseq's decoder layer, with the norms before or after the blocks."""

from typing import Any

from ray_smooth.plan.blocks import POST_NORM, Architecture, Block, NoNorm, Stack
from ray_smooth.plan.families import fairseq
from ray_smooth.plan.residual import CENTRED


def blocks(config: Any, index: int) -> list[Block]:
    no_norm = None if config.do_layer_norm_before else POST_NORM
    if not config.layer_norm_elementwise_affine:
        no_norm = NoNorm("the norm has no weights")
    return [
        fairseq.attention("self_attn", config.num_attention_heads, no_norm),
        fairseq.mlp(config.activation_function, no_norm),
    ]


ARCHITECTURE = Architecture(
    model_types=["opt"],
    stacks=[Stack("decoder.layers", blocks)],
    vllm={"self_attn.q_proj": "self_attn.qkv_proj"},
    residual=CENTRED,
)
