"""Nemotron-H and Nemotron 3: each layer is one mixer, and no MLP or expert has a gate."""

from typing import Any

from ray_smooth.plan.blocks import MLP, Architecture, Block, Stack
from ray_smooth.plan.configs import layer_type
from ray_smooth.plan.families import llama, qwen_moe
from ray_smooth.plan.mixers import Mamba
from ray_smooth.plan.parts import Linear, Norm
from ray_smooth.plan.residual import Residual

_MIXER: dict[str, Any] = {"module": "mixer", "norm": Norm("norm")}


def mamba(config: Any) -> Block:
    return Mamba(**_MIXER)


def attention(config: Any) -> Block:
    linears = {name: Linear(f"mixer.{name}_proj") for name in "qkvo"}
    return llama.attention(config, **_MIXER, **linears, rope=None)


def mlp(config: Any) -> Block:
    up, down = Linear("mixer.up_proj"), Linear("mixer.down_proj")
    return MLP(**_MIXER, up=up, down=down, activation=config.mlp_hidden_act)


def moe(config: Any) -> Block:
    return qwen_moe.moe(
        config,
        **_MIXER,
        router="mixer.gate",
        names=("up_proj", "down_proj"),
        shared="mixer.shared_experts",
        activation=config.mlp_hidden_act,
        latent="mixer.fc1_latent_proj" if config.moe_latent_size else None,
        from_latent="mixer.fc2_latent_proj" if config.moe_latent_size else None,
    )


def blocks(config: Any, index: int) -> list[Block]:
    mixers = {"linear_attention": mamba, "full_attention": attention, "mlp": mlp, "moe": moe}
    return [mixers[layer_type(config, "layers_block_type", index, mixers)](config)]


ARCHITECTURE = Architecture(
    model_types=["nemotron_h"],
    stacks=[Stack("layers", blocks)],
    prefix="backbone",
    vllm={"mixer.q_proj": "mixer.qkv_proj"},
    residual=Residual(embedding="embeddings", norm=Norm("norm_f")),
)
