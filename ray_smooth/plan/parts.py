"""The parts that every block expands into. Module names are relative to their layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ray_smooth.plan.site import Address, Group, Span, Stream, Ties


@dataclass(frozen=True)
class Linear:
    """A linear layer, or the `rows` of a fused one. `transposed` weights are inputs by outputs."""

    module: str
    rows: Span | None = None
    transposed: bool = False
    quantized: bool = True
    served_as: str | None = field(default=None, kw_only=True)  # not public; see `Projection`


@dataclass(frozen=True)
class ExpertLinear(Linear):
    """The gate, up or down of one routed expert."""

    expert: int = 0
    share: float = 1.0  # of the tokens that it sees, on average
    part: str | None = None  # where it lies in a stacked tensor


@dataclass(frozen=True)
class Norm:
    """A norm that multiplies by `offset + weight`, and whose output only its block reads."""

    module: str
    offset: float = 0.0


@dataclass(frozen=True)
class Input:
    """The activation that some linear layers read. vLLM serves each of `matrices` as one."""

    matrices: Sequence[Sequence[Linear]]
    group: Group
    at: str | None = None  # the module to hook, if not the first linear layer
    stream: Stream | None = None  # if not the layer's own
    vllm: Address | None = None  # if the architecture's names for vLLM do not lead to it
    absorbed: bool = False  # vLLM multiplies its reader into the neighbouring layers

    @property
    def module(self) -> str:
        return self.at or self.matrices[0][0].module

    @property
    def linears(self) -> list[Linear]:
        return [linear for fused in self.matrices for linear in fused]

    @property
    def role(self) -> Literal["input"]:
        return "input"


@dataclass(frozen=True)
class Output:
    """What a module gives, and every rank computes in full: an indexer's queries or keys."""

    source: Linear | Norm
    vllm: Address

    @property
    def module(self) -> str:
        return self.source.module

    @property
    def role(self) -> Literal["output"]:
        return "output"


@dataclass(frozen=True)
class Heads:
    """The queries, keys or values that the kernel of the attention `module` gets."""

    module: str
    role: Literal["q", "k", "v"]
    linear: Linear
    count: int
    head_dim: int
    as_projected: bool  # no norm and no RoPE lies between `linear` and the kernel
    output_of: str | None = None  # the norm whose output goes straight to the kernel
    unzipped_in_vllm: bool = False  # it reorders RoPE's neighbours into halves
    stream: Stream | None = None  # if not the layer's own


@dataclass(frozen=True, kw_only=True)
class Fold:
    """An exact place for a scale: `source`'s output channels reach `sinks`, and nothing else.

    If the taps are q and k, the two sides meet in attention logits, and the sink's outputs are
    multiplied in place of its inputs.
    """

    applier: str
    source: Linear | Norm
    sinks: Sequence[Linear | Norm]
    module: str | None = None  # names the site; by default the first sink does
    taps: Sequence[Input | Output | Heads] = ()  # by default, what the sinks read
    ties: Ties | None = None
    power: float = 1.0  # the source is divided by this power of the scale
    outputs: Sequence[str] = ()  # modules whose outputs the gate compares

    def expand(self, *_: Any) -> Iterator["Fold"]:
        """A fold is also a block, of one part."""
        yield self


@dataclass(frozen=True)
class Branch:
    """How a block hangs on the residual stream: `readers` read `norm`, and `writers` add to it."""

    norm: Norm
    readers: Sequence[Linear]
    writers: Sequence[Linear]
    values: Linear | None = None  # if the writers read nothing but mixtures of each head's values
    head_dim: int = 0


@dataclass(frozen=True)
class NoFold:
    """An applier that would not be exact in `module`, and why."""

    applier: str
    module: str
    reason: str
    outputs: Sequence[str] = ()  # modules whose outputs the gate compares
