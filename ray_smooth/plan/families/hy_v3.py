"""HY3: Qwen3's attention, dense first layers and a shared expert."""

from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.plan.blocks import Block
from ray_smooth.plan.families import llama, qwen3, qwen_moe
from ray_smooth.plan.parts import Norm
from ray_smooth.plan.residual import Predictors, Residual

_RENAMES = {"mlp.router.gate": "mlp.gate", "mlp.shared_mlp": "mlp.shared_experts"}


def blocks(config: Any, index: int) -> list[Block]:
    _check_both_readings(config)
    if config.mlp_layer_types[index] == "dense":
        return [qwen3.attention(config), llama.mlp()]
    shared = "mlp.shared_mlp" if config.num_shared_experts else None
    moe = qwen_moe.moe(config, router="mlp.router.gate", shared=shared, renames=_RENAMES)
    return [qwen3.attention(config), moe]


def _check_both_readings(config: Any) -> None:
    """vLLM reads other fields than transformers, and the two must build the same model."""
    kinds = list(config.mlp_layer_types)
    dense = kinds.count("dense")
    in_transformers = {
        "first_k_dense_replace": dense if "dense" not in kinds[dense:] else kinds,
        "expert_hidden_dim": config.moe_intermediate_size,
        "route_norm": True,
        "qk_norm": True,
    }
    for name, value in in_transformers.items():
        if getattr(config, name, value) != value:
            raise SmoothError(
                f"config.json disagrees with itself: vLLM reads {name}={getattr(config, name)}, "
                f"while transformers builds the model with {value}. Make it match the tensors."
            )


ARCHITECTURE = llama.family(
    ["hy_v3"],
    blocks,
    residual=Residual(predictors=Predictors(last_norm=Norm("final_layernorm"), head="shared_head")),
)
