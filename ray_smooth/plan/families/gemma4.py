"""Gemma 4: a bare norm on v, layers that share keys and values, and experts beside the MLP."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ray_smooth.plan.blocks import (
    BARE_V_NORM,
    Attention,
    Block,
    Part,
    Unfolded,
    norm_fold,
)
from ray_smooth.plan.configs import borrows_kv, layer_type
from ray_smooth.plan.families import llama
from ray_smooth.plan.mixtures import MoE
from ray_smooth.plan.parts import Input, Linear, NoFold, Norm
from ray_smooth.plan.residual import NORM_AFTER
from ray_smooth.plan.site import Address
from ray_smooth.plan.tensors import LayerTensors


@dataclass(frozen=True)
class SharingAttention:
    """Attention in a model whose layers share their cache. A scale on it would cross layers."""

    usual: Attention
    borrows: bool  # then it has no k and no v of its own

    def expand(self, tensors: LayerTensors, blocks: Sequence[Block]) -> Iterator[Part]:
        usual = self.usual
        normed = Input([[usual.q, usual.k, usual.v]], "norms")
        if self.borrows:
            normed = Input([[usual.q]], "norms", vllm=Address(usual.q.module, "input"))
        yield normed
        yield norm_fold("ln_to_qkv", usual.module, usual.norm, normed)
        yield NoFold("qk", usual.module, "the layers share their keys")
        yield Input([[usual.o]], "attention")
        yield NoFold("vo", usual.module, BARE_V_NORM, [usual.o.module])


def attention(config: Any, index: int) -> Block:
    kind = layer_type(config, "layer_types", index, ("sliding_attention", "full_attention"))
    v = Linear("self_attn.v_proj")
    if config.attention_k_eq_v and kind == "full_attention":
        v = Linear("self_attn.k_proj", served_as=v.module)
    usual = llama.attention(
        config.per_layer_config[index],
        v=v,
        bare_v_norm="self_attn.v_norm",
        **{name: Norm(f"self_attn.{name}") for name in ("q_norm", "k_norm")},
    )
    if config.num_kv_shared_layers:
        return SharingAttention(usual, borrows_kv(config, index))
    return usual


def blocks(config: Any, index: int) -> list[Block]:
    found = [attention(config, index), llama.mlp(norm=Norm("pre_feedforward_layernorm"))]
    if config.enable_moe_block:
        moe = MoE(
            module="",
            norm=Norm("pre_feedforward_layernorm_2"),
            router="router.proj",
            count=config.num_experts,
            active=config.top_k_experts,
            size=config.moe_intermediate_size,
            router_reads_norm=False,  # it reads the residual stream
        )
        found.append(moe)
    if config.hidden_size_per_layer_input:
        found.append(Unfolded(["per_layer_input_gate", "per_layer_projection"]))
    return found


ARCHITECTURE = llama.family(["gemma4_text"], blocks, residual=NORM_AFTER)
