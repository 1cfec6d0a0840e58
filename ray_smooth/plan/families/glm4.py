"""GLM-4: RoPE pairs neighbours in part of each head, and gate and up are one tensor."""

from typing import Any

from ray_smooth.plan.blocks import Architecture, Block, Stack
from ray_smooth.plan.families import llama, phi3
from ray_smooth.plan.residual import NORM_AFTER


def blocks(config: Any, index: int) -> list[Block]:
    rope = llama.partial_rope(config, neighbours=True)
    return [llama.attention(config, rope=rope), phi3.fused_mlp(config)]


ARCHITECTURE = Architecture(
    model_types=["glm4"],
    stacks=[Stack("layers", blocks)],
    vllm=llama.FUSED_IN_VLLM,
    residual=NORM_AFTER,
)
