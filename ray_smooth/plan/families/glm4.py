"""GLM-4: RoPE pairs neighbours in part of each head, and gate and up are one tensor."""

from typing import Any

from ray_smooth.plan.blocks import Block
from ray_smooth.plan.families import llama, phi3
from ray_smooth.plan.residual import NORM_AFTER


def blocks(config: Any, index: int) -> list[Block]:
    rope = llama.partial_rope(config, neighbours=True)
    return [llama.attention(config, rope=rope), phi3.fused_mlp(config)]


ARCHITECTURE = llama.family(["glm4"], blocks, residual=NORM_AFTER)
