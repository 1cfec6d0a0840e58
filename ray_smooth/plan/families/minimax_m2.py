"""MiniMax M2: the q and k norms span all heads, and the experts are named as Mixtral's."""

from typing import Any

from ray_smooth.plan.blocks import Block
from ray_smooth.plan.families import llama, mixtral
from ray_smooth.plan.parts import Norm


def blocks(config: Any, index: int) -> list[Block]:
    norms = {name: Norm(f"self_attn.{name}") for name in ("q_norm", "k_norm")}
    return [llama.attention(config, rope=llama.partial_rope(config), **norms), mixtral.moe(config)]


ARCHITECTURE = llama.family(["minimax_m2"], blocks)
