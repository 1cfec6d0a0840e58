"""The blocks that an architecture is declared in, and the folds that each expands into.

A new kind of block is one class with an `expand`. Module names are relative to their layer.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from ray_smooth.errors import SmoothError
from ray_smooth.plan.experts import ExpertStorage
from ray_smooth.plan.parts import Fold, Heads, Input, Linear, NoFold, Norm
from ray_smooth.plan.site import Rope, Stream, Ties
from ray_smooth.plan.tensors import LayerTensors

Part = Input | Heads | Fold | NoFold | ExpertStorage


@runtime_checkable
class Block(Protocol):
    def expand(self, tensors: LayerTensors, blocks: Sequence["Block"], /) -> Iterator[Part]:
        """The block's activations and folds, in order. `blocks` are all those of its layer."""


@dataclass(frozen=True)
class NoNorm:
    """Stands where a block has no norm to fold into."""

    reason: str


POST_NORM = NoNorm("the norm's output also feeds the residual stream")
_GATED = "the MLP is gated"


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

    def expand(self, tensors: LayerTensors, blocks: Sequence[Block]) -> Iterator[Part]:
        if min(self.heads, self.kv_heads) < 1:
            raise SmoothError(f"The config gives {tensors.name(self.module)} no heads.")
        matrices = [[self.q] if self.cross else [self.q, self.k, self.v]]
        matrices += [b.first for b in blocks if isinstance(b, MLP) and b.is_parallel(blocks)]
        normed = Input(matrices, "norms")
        yield normed
        yield _norm_fold("ln_to_qkv", self.module, self.norm, normed)
        if self.cross:
            yield Input([[self.k, self.v]], "norms", stream="source")

        head_dim = tensors.rows(self.q).span.width // self.heads
        q = self._heads("q", self.q, self.q_norm, head_dim)
        k = self._heads("k", self.k, self.k_norm, head_dim)
        yield from (q, k, self._heads("v", self.v, None, head_dim))
        keys, queries = self.k_norm or self.k, self.q_norm or self.q
        groups = min(tensors.outputs(side)[0].span.width for side in (keys, queries)) // head_dim
        yield Fold(
            applier="qk",
            module=self.module,
            source=keys,
            sinks=[queries],
            taps=[q, k],
            ties=Ties(groups, head_dim, self.rope),
        )

        attended = Input([[self.o]], "attention")
        yield attended
        yield Fold(
            applier="vo",
            module=self.module,
            source=self.v,
            sinks=[self.o],
            taps=[attended],
            ties=Ties(self.kv_heads, head_dim),
            outputs=[self.o.module],
        )

    def _heads(
        self, role: Literal["q", "k", "v"], linear: Linear, norm: Norm | None, head_dim: int
    ) -> Heads:
        return Heads(
            self.module,
            role,
            linear,
            count=self.heads if role == "q" else self.kv_heads,
            head_dim=head_dim,
            as_projected=role == "v" or not (self.rope or norm),
            stream="source" if self.cross and role != "q" else None,
        )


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

    @property
    def first(self) -> list[Linear]:
        """The linear layers that read the norm."""
        return [linear for linear in (self.gate, self.up) if linear]

    def is_parallel(self, blocks: Sequence[Block]) -> bool:
        """Whether an attention block reads the same norm."""
        return isinstance(self.norm, Norm) and any(
            isinstance(block, Attention) and block.norm == self.norm for block in blocks
        )

    def expand(self, tensors: LayerTensors, blocks: Sequence[Block]) -> Iterator[Part]:
        if self.is_parallel(blocks):
            reason = "attention and the MLP read one norm, which ln_to_qkv covers"
            yield NoFold("ln_to_mlp", self.module, reason)
        else:
            normed = Input([self.first], "norms")
            yield normed
            yield _norm_fold("ln_to_mlp", self.module, self.norm, normed)

        hidden, outputs = Input([[self.down]], "down"), [self.down.module]
        yield hidden
        if self.gate:
            yield fold_into("down", self.module, self.up, hidden, outputs)
            yield NoFold("relu_bridge", self.module, _GATED)
            return
        yield NoFold("down", self.module, "the MLP has no gate", outputs)
        if self.activation == "relu":
            yield fold_into("relu_bridge", self.module, self.up, hidden)
        else:
            reason = f"a scale passes through ReLU only, not {self.activation}"
            yield NoFold("relu_bridge", self.module, reason)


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

    def expand(self, tensors: LayerTensors, blocks: Sequence[Block]) -> Iterator[Part]:
        storage = ExpertStorage(
            self.module, self.router, self.count, self.active, self.size, self.names
        ).found_in(tensors, self.stacked)
        yield storage
        routed: dict[str, Sequence[Linear]] = {
            f"{storage.module}.{n}": storage.linears(n) for n in range(self.count)
        }
        shared: dict[str, Sequence[Linear]] = {}
        if self.shared:
            shared[self.shared] = [
                Linear(f"{self.shared}.{n}_proj") for n in ("gate", "up", "down")
            ]

        gates = [Linear(name, quantized=False) for name in (self.router, self.shared_gate) if name]
        firsts = [mlp[:2] for mlp in (*routed.values(), *shared.values())]
        normed = Input([gates, *firsts], "norms", at=self.module)
        yield normed
        outputs = [self.module, *filter(None, [self.shared, self.shared_gate])]
        yield _norm_fold("ln_to_mlp", self.module, self.norm, normed, outputs)

        for module, (_, up, down) in (*shared.items(), *routed.items()):
            hidden = Input([[down]], "down" if module in shared else "experts")
            yield hidden
            yield fold_into("down", module, up, hidden)
        yield NoFold("relu_bridge", self.module, _GATED)


def _norm_fold(
    applier: str, module: str, norm: Norm | NoNorm, normed: Input, outputs: Sequence[str] = ()
) -> Fold | NoFold:
    if isinstance(norm, NoNorm):
        return NoFold(applier, module, norm.reason, outputs)
    return fold_into(applier, module, norm, normed, outputs)


def fold_into(
    applier: str, module: str, source: Linear | Norm, read: Input, outputs: Sequence[str] = ()
) -> Fold:
    """The fold from `source` into all the linear layers that read its output."""
    return Fold(
        applier=applier,
        module=module,
        source=source,
        sinks=read.linears,
        taps=[read],
        outputs=outputs,
    )


@dataclass(frozen=True)
class Stack:
    """A list of layers at `path` in the base model. `blocks(config, index)` describes one."""

    path: str
    blocks: Callable[[Any, int], Sequence[Block]]
    depth: str = "num_hidden_layers"  # the config field that counts the layers
    stream: Stream = "source"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model family.

    `vllm` maps a module to vLLM's name for it, where that differs; None if vLLM lacks the family.
    """

    model_types: Sequence[str]
    stacks: Sequence[Stack]
    prefix: str = "model"  # transformers' name for the base model
    vllm: Mapping[str, str] | None = field(default_factory=dict)
