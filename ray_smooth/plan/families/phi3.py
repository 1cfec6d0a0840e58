"""Phi-3: q, k and v are stored as one tensor, and so are gate and up."""

from typing import Any

from ray_smooth.plan.blocks import MLP, Block
from ray_smooth.plan.configs import head_dim
from ray_smooth.plan.families import llama
from ray_smooth.plan.parts import Linear
from ray_smooth.plan.site import Span


def fused_mlp(config: Any) -> MLP:
    size = config.intermediate_size
    gate, up = (Linear("mlp.gate_up_proj", Span(start, size)) for start in (0, size))
    return llama.mlp(gate=gate, up=up)


def blocks(config: Any, index: int) -> list[Block]:
    q_size = config.num_attention_heads * head_dim(config)
    kv_size = config.num_key_value_heads * head_dim(config)
    spans = Span(0, q_size), Span(q_size, kv_size), Span(q_size + kv_size, kv_size)
    q, k, v = (Linear("self_attn.qkv_proj", span) for span in spans)
    rope = llama.partial_rope(config)
    return [llama.attention(config, q=q, k=k, v=v, rope=rope), fused_mlp(config)]


ARCHITECTURE = llama.family(["phi3"], blocks, vllm={})
