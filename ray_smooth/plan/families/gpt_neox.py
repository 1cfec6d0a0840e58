"""GPT-NeoX and Pythia: one tensor holds q, k and v, interleaved by head."""

from typing import Any

from ray_smooth.plan.blocks import MLP, Architecture, Attention, Block, NoNorm, Stack
from ray_smooth.plan.families import llama
from ray_smooth.plan.parts import Linear, Norm
from ray_smooth.plan.residual import CENTRED
from ray_smooth.plan.site import Rope, Span


def attention(
    config: Any, module: str, norm: Norm | NoNorm, kv_heads: int, rope: Rope | None
) -> Attention:
    """Rows come in one group for each KV head: its query heads, then k, then v."""
    dim = config.hidden_size // config.num_attention_heads
    queries = config.num_attention_heads // kv_heads * dim
    q, k, v = (
        Linear(f"{module}.query_key_value", Span(start, size, kv_heads, queries + 2 * dim))
        for start, size in [(0, queries), (queries, dim), (queries + dim, dim)]
    )
    o, heads = Linear(f"{module}.dense"), config.num_attention_heads
    return Attention(
        module=module, norm=norm, q=q, k=k, v=v, o=o, heads=heads, kv_heads=kv_heads, rope=rope
    )


def mlp(norm: Norm | NoNorm, activation: str) -> MLP:
    up, down = Linear("mlp.dense_h_to_4h"), Linear("mlp.dense_4h_to_h")
    return MLP(module="mlp", norm=norm, up=up, down=down, activation=activation)


def blocks(config: Any, index: int) -> list[Block]:
    heads, rope = config.num_attention_heads, llama.partial_rope(config)
    return [
        attention(config, "attention", Norm("input_layernorm"), heads, rope),
        mlp(Norm("post_attention_layernorm"), config.hidden_act),
    ]


ARCHITECTURE = Architecture(
    model_types=["gpt_neox"],
    stacks=[Stack("layers", blocks)],
    prefix="gpt_neox",
    residual=CENTRED,
)
