"""Llama, and the families that differ from it only in biases and multipliers."""

from collections.abc import Sequence
from typing import Any

from ray_smooth.plan.blocks import MLP, Architecture, Attention, Block, Blocks, Stack
from ray_smooth.plan.configs import head_dim
from ray_smooth.plan.parts import Linear, Norm
from ray_smooth.plan.residual import Residual
from ray_smooth.plan.site import Rope

FUSED_IN_VLLM = {"self_attn.q_proj": "self_attn.qkv_proj", "mlp.gate_proj": "mlp.gate_up_proj"}


def partial_rope(config: Any, neighbours: bool = False) -> Rope:
    share = config.rope_parameters.get("partial_rotary_factor", 1.0)
    return Rope(int(head_dim(config) * share), neighbours)


def attention(config: Any, **changes: Any) -> Attention:
    llama = {
        "module": "self_attn",
        "norm": Norm("input_layernorm"),
        **{name: Linear(f"self_attn.{name}_proj") for name in "qkvo"},
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "rope": Rope(head_dim(config)),
    }
    return Attention(**llama | changes)


def mlp(**changes: Any) -> MLP:
    llama: dict[str, Any] = {
        "module": "mlp",
        "norm": Norm("post_attention_layernorm"),
        **{name: Linear(f"mlp.{name}_proj") for name in ("gate", "up", "down")},
    }
    return MLP(**llama | changes)


def blocks(config: Any, index: int) -> list[Block]:
    return [attention(config), mlp()]


def family(model_types: Sequence[str], blocks: Blocks, **changes: Any) -> Architecture:
    """A family that has Llama's one stack, its names in vLLM and its residual stream."""
    llama: dict[str, Any] = {"vllm": FUSED_IN_VLLM, "residual": Residual()}
    return Architecture(
        model_types=model_types, stacks=[Stack("layers", blocks)], **llama | changes
    )


_QWEN2 = ("qwen2", "qwen2_vl_text", "qwen2_5_vl_text")
ARCHITECTURE = family(["llama", "mistral", "ministral3", "granite", *_QWEN2], blocks)
