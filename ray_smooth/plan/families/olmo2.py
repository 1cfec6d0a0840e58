"""OLMo 2: norms follow the blocks, and the q and k norms span all heads."""

from typing import Any

from ray_smooth.plan.blocks import Block, NoNorm
from ray_smooth.plan.families import llama
from ray_smooth.plan.parts import Norm
from ray_smooth.plan.residual import NORM_AFTER


def blocks(config: Any, index: int) -> list[Block]:
    none = NoNorm("the block reads the residual stream itself, and its norm comes after it")
    q_norm, k_norm = Norm("self_attn.q_norm"), Norm("self_attn.k_norm")
    return [llama.attention(config, norm=none, q_norm=q_norm, k_norm=k_norm), llama.mlp(norm=none)]


ARCHITECTURE = llama.family(["olmo2"], blocks, residual=NORM_AFTER)
