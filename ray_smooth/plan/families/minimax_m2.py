"""MiniMax M2: the q and k norms span all heads, and the experts are named as Mixtral's."""

from typing import Any

from ray_smooth.plan.blocks import Architecture, Block, Stack
from ray_smooth.plan.families import llama, mixtral
from ray_smooth.plan.parts import Norm
from ray_smooth.plan.residual import Residual


def blocks(config: Any, index: int) -> list[Block]:
    norms = {name: Norm(f"self_attn.{name}") for name in ("q_norm", "k_norm")}
    return [llama.attention(config, rope=llama.partial_rope(config), **norms), mixtral.moe(config)]


ARCHITECTURE = Architecture(
    model_types=["minimax_m2"],
    stacks=[Stack("layers", blocks)],
    vllm=llama.FUSED_IN_VLLM,
    residual=Residual(),
)
