"""The blocks that an architecture is declared in, and the folds that each expands into.

A new kind of block is one class with an `expand`. Module names are relative to their layer.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, runtime_checkable

from ray_smooth.errors import SmoothError
from ray_smooth.plan.experts import ExpertStorage
from ray_smooth.plan.parts import Branch, Fold, Heads, Input, Linear, NoFold, Norm, Output
from ray_smooth.plan.residual import UNDECLARED, Residual
from ray_smooth.plan.site import Rope, Stream, Ties
from ray_smooth.plan.tensors import LayerTensors

Part = Input | Output | Heads | Fold | NoFold | Branch | ExpertStorage


@runtime_checkable
class Block(Protocol):
    def expand(self, tensors: LayerTensors, blocks: Sequence["Block"], /) -> Iterator[Part]:
        """The block's activations and folds, in order. `blocks` are all those of its layer."""


Blocks = Callable[[Any, int], Sequence[Block]]  # from a config and a layer's number


@dataclass(frozen=True)
class NoNorm:
    """Stands where a block has no norm to fold into."""

    reason: str


POST_NORM = NoNorm("the norm's output also feeds the residual stream")
BARE_V_NORM = "v passes a norm that has no weights"
GATED = "the MLP is gated"
_BRIDGES = {"relu": 1.0, "relu2": 0.5}  # f(x / s ** power) = f(x) / s


@dataclass(frozen=True, kw_only=True)
class Attention:
    """An attention block. With `cross`, k and v read the encoder's output.

    The fields after `cross` are not public.
    """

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
    bare_qk_norm: bool = False  # q and k pass a norm that has no weights
    bare_v_norm: str | None = None  # such a norm on v
    unzipped_in_vllm: bool = False  # it reorders RoPE's neighbours into halves
    gated: bool = False  # a gate multiplies each channel before o

    def expand(self, tensors: LayerTensors, blocks: Sequence[Block]) -> Iterator[Part]:
        if min(self.heads, self.kv_heads) < 1:
            raise SmoothError(f"The config gives {tensors.name(self.module)} no heads.")
        matrices = [[self.q] if self.cross else [self.q, self.k, self.v]]
        matrices += [b.first for b in blocks if isinstance(b, MLP) and b.is_parallel(blocks)]
        normed = Input(matrices, "norms")
        yield normed
        yield norm_fold("ln_to_qkv", self.module, self.norm, normed)
        if self.cross:
            yield Input([[self.k, self.v]], "norms", stream="source")

        head_dim = tensors.rows(self.q).span.width // self.heads
        q = self._heads("q", self.q, self.q_norm, head_dim)
        k = self._heads("k", self.k, self.k_norm, head_dim)
        yield from (q, k, self._heads("v", self.v, None, head_dim))
        yield self._qk(tensors, q, k)
        attended = Input([[self.o]], "attention")
        yield attended
        yield self._vo(attended, head_dim)
        if isinstance(self.norm, Norm):
            values = None if self.gated or self.bare_v_norm else self.v
            yield Branch(self.norm, normed.linears, [self.o], values, head_dim)

    def _qk(self, tensors: LayerTensors, q: Heads, k: Heads) -> Fold | NoFold:
        if self.bare_qk_norm:
            return NoFold("qk", self.module, "q and k pass a norm that has no weights")
        keys, queries = self.k_norm or self.k, self.q_norm or self.q
        groups = min(tensors.outputs(side)[0].span.width for side in (keys, queries)) // q.head_dim
        return Fold(
            applier="qk",
            module=self.module,
            source=keys,
            sinks=[queries],
            taps=[q, k],
            ties=Ties(groups, q.head_dim, self.rope),
        )

    def _vo(self, attended: Input, head_dim: int) -> Fold | NoFold:
        if self.bare_v_norm:
            return NoFold("vo", self.module, BARE_V_NORM, [self.o.module])
        return Fold(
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
            output_of=self.bare_v_norm if role == "v" else None,
            unzipped_in_vllm=self.unzipped_in_vllm and role != "v",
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
            yield norm_fold("ln_to_mlp", self.module, self.norm, normed)

        hidden, outputs = Input([[self.down]], "down"), [self.down.module]
        yield hidden
        if isinstance(self.norm, Norm):
            yield Branch(self.norm, self.first, [self.down])
        if self.gate:
            yield fold_into("down", self.module, self.up, hidden, outputs)
            yield NoFold("relu_bridge", self.module, GATED)
            return
        yield NoFold("down", self.module, "the MLP has no gate", outputs)
        yield relu_bridge(self.module, self.up, hidden, self.activation)


@dataclass(frozen=True)
class Unfolded:
    """Linear layers that take no fold. Each is still observed, rounded and exported."""

    modules: Sequence[str]

    def expand(self, tensors: LayerTensors, blocks: Sequence[Block]) -> Iterator[Part]:
        yield from (Input([[Linear(module)]], "norms") for module in self.modules)


def relu_bridge(module: str, up: Linear, hidden: Input, activation: str) -> Fold | NoFold:
    """The fold from `up` through the activation of an MLP that has no gate."""
    if activation not in _BRIDGES:
        reason = f"a scale passes through ReLU only, not {activation}"
        return NoFold("relu_bridge", module, reason)
    return replace(fold_into("relu_bridge", module, up, hidden), power=_BRIDGES[activation])


def norm_fold(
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
    blocks: Blocks
    depth: str = "num_hidden_layers"  # the config field that counts the layers
    stream: Stream = "source"
    # From the beginnings of the checkpoint's names within a layer to transformers'. The first wins.
    renames: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model family.

    `vllm` maps a module to vLLM's name for it, where that differs; None if vLLM lacks the family.
    With "derive", the engine works the names out, and checks them against transformers.
    `residual` is not public. A text there says why the family cannot be rotated.
    """

    model_types: Sequence[str]
    stacks: Sequence[Stack]
    prefix: str = "model"  # transformers' name for the base model
    vllm: Mapping[str, str] | Literal["derive"] | None = field(default_factory=dict)
    residual: Residual | str = UNDECLARED
