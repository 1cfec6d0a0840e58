"""The words in which an architecture is declared. Module names are relative to their layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ray_smooth.plan.site import Rope, Span


@dataclass(frozen=True)
class Linear:
    """A linear layer, or the `rows` of a fused one. `transposed` weights are inputs by outputs."""

    module: str
    rows: Span | None = None
    transposed: bool = False
    quantized: bool = True


@dataclass(frozen=True)
class Norm:
    """A norm that multiplies by `offset + weight`, and whose output only its block reads."""

    module: str
    offset: float = 0.0


@dataclass(frozen=True)
class NoNorm:
    """Stands where a block has no norm to fold into."""

    reason: str


POST_NORM = NoNorm("the norm's output also feeds the residual stream")


@dataclass(frozen=True, kw_only=True)
class Attention:
    """An attention block. With `cross`, k and v read the encoder's output."""

    module: str
    norm: Norm | NoNorm
    q: Linear
    k: Linear
    v: Linear
    o: Linear
    heads: int
    kv_heads: int
    rope: Rope | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    cross: bool = False


@dataclass(frozen=True, kw_only=True)
class MLP:
    """`down(activation(gate) * up)`, or `down(activation(up))` without a gate.

    In a parallel block, give it the attention's own norm.
    """

    module: str
    norm: Norm | NoNorm
    up: Linear
    down: Linear
    gate: Linear | None = None
    activation: str = ""


@dataclass(frozen=True, kw_only=True)
class MoE:
    """`count` gated experts of `size` channels under `module`.experts, `active` for each token.

    Names are the checkpoint's. `renames` maps their beginnings to transformers' where they differ.
    """

    module: str
    norm: Norm | NoNorm
    router: str
    count: int
    active: int
    size: int
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacked: tuple[str, str] | None = None  # 3-D tensors in `module`: gate and up, then down
    shared: str | None = None  # an MLP that every token takes
    shared_gate: str | None = None
    renames: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Fold:
    """An applier of your own: `source`'s output channels reach `sinks`, and nothing else."""

    applier: str
    source: Linear | Norm
    sinks: Sequence[Linear]


Block = Attention | MLP | MoE | Fold


@dataclass(frozen=True)
class Stack:
    """A list of layers at `path` in the base model. `blocks(config, index)` describes one."""

    path: str
    blocks: Callable[[Any, int], Sequence[Block]]
    depth: str = "num_hidden_layers"  # the config field that counts the layers
    stream: Literal["source", "target"] = "source"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model family.

    `vllm` maps a module to vLLM's name for it, where that differs; None if vLLM lacks the family.
    """

    model_types: Sequence[str]
    stacks: Sequence[Stack]
    prefix: str = "model"  # transformers' name for the base model
    vllm: Mapping[str, str] | None = field(default_factory=dict)
