"""GPT-2: weights are stored transposed, with q, k and v side by side."""

from typing import Any

from ray_smooth.plan.blocks import MLP, Architecture, Attention, Block, Stack
from ray_smooth.plan.parts import Linear, Norm
from ray_smooth.plan.residual import CENTRED
from ray_smooth.plan.site import Span


def blocks(config: Any, index: int) -> list[Block]:
    size = config.n_embd
    q, k, v = (Linear("attn.c_attn", Span(i * size, size), transposed=True) for i in range(3))
    o, up, down = (
        Linear(name, transposed=True) for name in ("attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    )
    heads = config.n_head
    return [
        Attention(
            module="attn", norm=Norm("ln_1"), q=q, k=k, v=v, o=o, heads=heads, kv_heads=heads
        ),
        MLP(
            module="mlp", norm=Norm("ln_2"), up=up, down=down, activation=config.activation_function
        ),
    ]


ARCHITECTURE = Architecture(
    model_types=["gpt2"],
    stacks=[Stack("h", blocks)],
    prefix="transformer",
    residual=CENTRED,
)
