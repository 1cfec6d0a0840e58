"""gpt-oss: experts that are transposed, interleaved and biased, with a clamp on up."""

from typing import Any

from ray_smooth.plan.blocks import Block
from ray_smooth.plan.families import llama
from ray_smooth.plan.mixtures import MoE
from ray_smooth.plan.parts import Linear, Norm


def blocks(config: Any, index: int) -> list[Block]:
    moe = MoE(
        module="mlp",
        norm=Norm("post_attention_layernorm"),
        router="mlp.router",
        count=config.num_local_experts,
        active=config.num_experts_per_tok,
        size=config.intermediate_size,
        interleaved=True,
        no_down="the output of up is clamped, and has 1 added",
    )
    linears = {n: Linear(f"self_attn.{n}_proj", served_as=f"attn.{n}_proj") for n in "qkvo"}
    return [llama.attention(config, **linears), moe]


_IN_VLLM = {
    "self_attn.q_proj": "attn.qkv_proj",
    "self_attn.attn": "attn.attn",
    "self_attn.o_proj": "attn.o_proj",
}
ARCHITECTURE = llama.family(["gpt_oss"], blocks, vllm=_IN_VLLM)
