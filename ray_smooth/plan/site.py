"""Sites and taps: the values that every later stage works from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from ray_smooth.utils.grouping import lists_by_key

APPLIERS = (
    *("ln_to_qkv", "q_latent", "kv_latent", "index_qk", "qk", "vo", "ln_to_delta", "delta_out"),
    *("ln_to_mamba", "mamba_out", "ln_to_mlp", "latent_to_experts", "down", "relu_bridge"),
)
Group = Literal["norms", "attention", "down", "experts"]
Stream = Literal["source", "target"]  # whose tokens: the input's, or a decoder's own
# q, k, v: as the attention kernel gets them. experts: inside the experts, before down.
Point = Literal["input", "output", "q", "k", "v", "experts"]
Outer = Literal["head", "embedding", "tower", "predictor"]  # what lies outside the stacks


@dataclass(frozen=True)
class Span:
    """Positions along an axis: `blocks` runs of `size`, the first at `start`, `stride` apart."""

    start: int
    size: int
    blocks: int = 1
    stride: int = 0

    @property
    def width(self) -> int:
        return self.size * self.blocks

    @property
    def end(self) -> int:
        return self.start + (self.blocks - 1) * self.stride + self.size


@dataclass(frozen=True)
class Rope:
    """RoPE on the first `size` channels of a head. It pairs their halves, or neighbours."""

    size: int
    neighbours: bool = False


@dataclass(frozen=True)
class Ties:
    """Channels that share a scale: the heads within each of `groups`, and each RoPE pair."""

    groups: int
    head_dim: int
    rope: Rope | None = None


@dataclass(frozen=True)
class Experts:
    """A layer's routed experts."""

    name: str  # as the checkpoint spells it
    count: int
    router_tensor: str
    module: str  # this and `router` are transformers' names, relative to the layer
    router: str
    stacked: tuple[str, ...] = ()  # the tensors that hold them all, if any do
    transposed: bool = False  # the stacked matrices are inputs by outputs
    biased: bool = False  # as in gpt-oss
    weighs_input: bool = False  # the router's score multiplies their input, not their output


@dataclass(frozen=True)
class Layer:
    """One block of a stack, which is the unit that the gate checks."""

    name: str  # as the checkpoint spells it
    stack: str
    index: int
    outputs: tuple[str, ...]  # the submodules whose outputs the gate compares
    experts: Experts | None = None
    stream: Stream = "source"

    @property
    def first(self) -> str:
        """Where the layer lies in a base model that has no other."""
        return f"{self.stack}.0"

    def as_first(self, name: str) -> str:
        """What one of the layer's tensors is called in such a model."""
        return self.first + name.removeprefix(self.name)


@dataclass(frozen=True)
class Slice:
    """The channels of one tensor that a site scales."""

    module: str
    tensor: str
    axis: int | None  # counted from the end; None flattens a norm's weight or a bias
    span: Span
    offset: float = 0.0  # the module applies `offset + tensor`
    scored: bool = True  # False for a sink that stays unquantized
    aliases: tuple[str, ...] = ()  # other modules that own these values, in a stacked tensor
    share: float = 1.0  # of the tokens that an expert sees, on average
    power: float = 1.0  # of the site's scale, that these channels take

    @property
    def modules(self) -> tuple[str, ...]:
        return (self.module, *self.aliases)

    @property
    def is_bias(self) -> bool:
        return self.tensor.endswith(".bias")


@dataclass(frozen=True)
class Site:
    """One place to fold a scale in: sources are divided by it and sinks are multiplied."""

    name: str
    applier: str
    layer: Layer
    sources: tuple[Slice, ...]
    sinks: tuple[Slice, ...]
    taps: tuple[str, ...]  # what the sinks read, or q and k
    ties: Ties | None = None
    divides: tuple[str, ...] = ()  # the taps whose activations shrink by the scale
    expert: int | None = None
    source_tap: str | None = None  # what the source reads, if it is a linear layer

    @property
    def slices(self) -> tuple[Slice, ...]:
        return self.sources + self.sinks

    @property
    def width(self) -> int:
        """The length of its scale. Where heads are tied, that holds one head of each group."""
        return self.ties.groups * self.ties.head_dim if self.ties else self.sinks[0].span.width

    @property
    def kind(self) -> Literal["logits", "attention", "experts", "linear"]:
        """What the scaled activation feeds, which decides how the search weighs its errors."""
        if len(self.taps) == 2:
            return "logits"
        if self.applier in ("ln_to_qkv", "kv_latent"):
            return "attention"
        return (
            "experts" if self.expert is None and any(p.share < 1 for p in self.sinks) else "linear"
        )

    @property
    def from_norm(self) -> bool:
        return self.sources[0].axis is None


def sites_by_layer(sites: Iterable[Site]) -> dict[Layer, list[Site]]:
    return lists_by_key((site.layer, site) for site in sites)


@dataclass(frozen=True)
class Skipped:
    """An applier that would not be exact in a block, and why."""

    name: str
    applier: str
    layer: Layer
    reason: str


@dataclass(frozen=True)
class Address:
    """Where an engine finds an activation, relative to its layer."""

    module: str
    point: Point
    span: Span | None = None
    unzipped: int = 0  # if not 0, each head of this size has its even channels before its odd ones
    norm: str | None = None  # to apply to the output, where a kernel does so out of sight


@dataclass(frozen=True)
class Tap:
    """One activation to observe."""

    name: str
    group: Group  # the `calibrate` switch that governs it
    layer: Layer
    width: int
    readers: tuple[str, ...]
    shards: int | None  # the most parts that tensor parallelism cuts it into; None: one a rank
    stream: str  # whose tokens it sees
    address: Address
    vllm: Address | None
    role: Literal["input", "output", "q", "k", "v"] = "input"
    projected_by: str | None = None  # the weight that gives q, k or v
    expert: int | None = None

    def replication(self, ranks: int) -> int:
        """How many neighbouring ranks hold the same channels."""
        return ranks // min(ranks, self.shards or ranks)


@dataclass(frozen=True)
class Projection:
    """A linear layer that an export quantizes."""

    module: str
    tensor: str
    rows: Span | None  # its part of an expert's stacked gate and up
    transposed: bool
    layer: Layer
    address: str  # transformers' module, relative to the layer
    tap: str
    fused: str  # the first of the projections that vLLM serves as one matrix
    expert: int | None = None
    aliases: tuple[str, ...] = ()
    share: float = 1.0  # of the tokens that it sees, on average
    absorbed: bool = False  # vLLM multiplies it into its neighbours
    served_as: str | None = None  # another name in the layer, by which vLLM looks up its scheme
    outer: Outer | None = None  # calibration sees none of those

    @property
    def is_end(self) -> bool:
        return self.outer in ("head", "embedding")

    @property
    def modules(self) -> tuple[str, ...]:
        return (self.module, *self.aliases)

    @property
    def unit(self) -> str:
        """Names what must share its scheme: vLLM's fused matrix, or all of a layer's experts."""
        experts = self.layer.experts
        return experts.name if experts and self.expert is not None else self.fused

    @property
    def is_biased_expert(self) -> bool:
        return bool(self.expert is not None and self.layer.experts and self.layer.experts.biased)

    @property
    def loaded_as(self) -> tuple[str, ...]:
        """Its names within the layer, in transformers and in vLLM."""
        return (self.address, self.served_as) if self.served_as else (self.address,)

    def shape(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, int]:
        """Its outputs and its inputs."""
        rows, columns = shapes[self.tensor][:: -1 if self.transposed else 1]
        return self.rows.width if self.rows else rows, columns
