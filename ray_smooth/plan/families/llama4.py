"""Llama 4: the router weighs its one expert's input, and some layers have no RoPE."""

from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.plan.blocks import Block
from ray_smooth.plan.families import llama
from ray_smooth.plan.mixtures import MoE
from ray_smooth.plan.parts import Linear, Norm
from ray_smooth.plan.site import Rope


def blocks(config: Any, index: int) -> list[Block]:
    turns = bool(config.no_rope_layers[index])  # despite its name, 1 means RoPE
    attention = llama.attention(
        config,
        rope=Rope(config.head_dim, neighbours=True) if turns else None,
        bare_qk_norm=turns and config.use_qk_norm,
        unzipped_in_vllm=True,
    )
    if index not in config.moe_layers:
        linears = {name: Linear(f"feed_forward.{name}_proj") for name in ("gate", "up", "down")}
        return [attention, llama.mlp(module="feed_forward", **linears)]
    if config.num_experts_per_tok != 1:
        raise SmoothError(
            f"The config's num_experts_per_tok is {config.num_experts_per_tok}. "
            "ray-smooth, like vLLM, runs Llama 4 only with one expert for each token."
        )
    moe = MoE(
        module="feed_forward",
        norm=Norm("post_attention_layernorm"),
        router="feed_forward.router",
        count=config.num_local_experts,
        active=1,
        size=config.intermediate_size,
        shared="feed_forward.shared_expert",
        weighs_input=True,
    )
    return [attention, moe]


ARCHITECTURE = llama.family(
    ["llama4_text"],
    blocks,
    vllm=llama.FUSED_IN_VLLM | {"feed_forward.gate_proj": "feed_forward.gate_up_proj"},
)
