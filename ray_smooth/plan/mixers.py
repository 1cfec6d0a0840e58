"""Blocks that stand where attention does: latent attention, the delta net and Mamba."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ray_smooth.errors import SmoothError
from ray_smooth.plan.blocks import Block, Part, fold_into
from ray_smooth.plan.parts import Branch, Fold, Input, Linear, NoFold, Norm, Output
from ray_smooth.plan.site import Address, Rope, Span, Ties
from ray_smooth.plan.tensors import DISAGREES, LayerTensors


@dataclass(frozen=True)
class Indexer:
    """Chooses the keys that each query sees. It reads its block's norm and q's latent."""

    head_dim: int
    rope: Rope

    def expand(self, module: str) -> Iterator[Part]:
        """Its own queries and keys meet as attention's do. They are seen before RoPE."""
        wq_b, k_norm = Linear(f"{module}.wq_b", quantized=False), Norm(f"{module}.k_norm")
        queries = Output(wq_b, Address(wq_b.module, "output"))
        fused, span = f"{module}.wk_weights_proj", Span(0, self.head_dim)
        keys = Output(k_norm, Address(fused, "output", span, norm=k_norm.module))
        yield from (queries, keys)
        yield Fold(
            applier="index_qk",
            module=module,
            source=k_norm,
            sinks=[wq_b],
            taps=[queries, keys],
            ties=Ties(1, self.head_dim, self.rope),
        )


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """DeepSeek's attention: k and v come from one narrow, normed latent, and q may too."""

    module: str
    norm: Norm
    heads: int
    key_size: int  # of the part of a head's key that comes from the latent
    value_size: int
    q_latent: bool
    indexer: Indexer | None = None

    def expand(self, tensors: LayerTensors, blocks: Sequence[Block]) -> Iterator[Part]:
        # The indexer only ranks, where a small error changes the result, so it stays unquantized.
        keys, weights, queries = (
            [Linear(f"{self.module}.indexer.{name}", quantized=False)] if self.indexer else []
            for name in ("wk", "weights_proj", "wq_b")
        )
        kv_a = self._linear("kv_a_proj_with_mqa")
        first = [[self._linear("q_proj")], [kv_a]]
        if self.q_latent:
            first = [[self._linear("q_a_proj"), kv_a]]
        normed = Input([*first, keys, weights], "norms")
        yield normed
        yield fold_into("ln_to_qkv", self.module, self.norm, normed)

        if self.q_latent:
            latent = Input([[self._linear("q_b_proj")], queries], "norms")
            yield latent
            yield fold_into("q_latent", self.module, Norm(f"{self.module}.q_a_layernorm"), latent)
        kv_b, kv_norm = self._linear("kv_b_proj"), Norm(f"{self.module}.kv_a_layernorm")
        latent = Input(
            [[kv_b]], "norms", vllm=self._latent_in_vllm(tensors, kv_norm), absorbed=True
        )
        yield latent
        yield fold_into("kv_latent", self.module, kv_norm, latent)
        if self.indexer:
            yield from self.indexer.expand(f"{self.module}.indexer")
        yield NoFold("qk", self.module, "the cache holds the latent, not the keys")

        head = self.key_size + self.value_size
        if (rows := tensors.rows(kv_b)).span.size != self.heads * head:
            raise SmoothError(
                f"{rows.module} has {rows.span.size} outputs, but the config says {self.heads} "
                f"heads of {head}. {DISAGREES}"
            )
        values = Linear(kv_b.module, Span(self.key_size, self.value_size, self.heads, head))
        attended = Input([[self._linear("o_proj")]], "attention")
        yield attended
        yield fold_into("vo", self.module, values, attended, [attended.module])
        yield Branch(self.norm, normed.linears, attended.linears, values, self.value_size)

    def _latent_in_vllm(self, tensors: LayerTensors, norm: Norm) -> Address:
        """vLLM may call neither the latent's norm nor its reader, so the norm is applied again."""
        module, start = "kv_a_proj_with_mqa", 0
        if self.q_latent:
            module, start = "fused_qkv_a_proj", tensors.rows(self._linear("q_a_proj")).span.size
        span = Span(start, tensors.outputs(norm)[0].span.size)
        return Address(f"{self.module}.{module}", "output", span, norm=norm.module)

    def _linear(self, name: str) -> Linear:
        return Linear(f"{self.module}.{name}")


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """A gated delta net. No scale passes its convolution, so only its two ends take one.

    `inputs` are the projections that vLLM runs as one, and `gates` those with one output a head.
    """

    module: str
    norm: Norm
    inputs: Sequence[str]
    gates: Sequence[str]
    head_dim: int  # of the values

    def expand(self, tensors: LayerTensors, blocks: Sequence[Block]) -> Iterator[Part]:
        inputs = [Linear(f"{self.module}.{name}") for name in self.inputs]
        gates = [Linear(f"{self.module}.{name}", quantized=False) for name in self.gates]
        normed = Input([inputs, gates], "norms")
        yield normed
        yield fold_into("ln_to_delta", self.module, self.norm, normed)

        mixed = Input([[Linear(f"{self.module}.out_proj")]], "attention")
        yield mixed
        yield Fold(
            applier="delta_out",
            module=self.module,
            source=Norm(f"{self.module}.norm"),
            sinks=mixed.linears,
            taps=[mixed],
            ties=Ties(1, self.head_dim),  # all heads share that norm
            outputs=[mixed.module],
        )
        yield Branch(self.norm, normed.linears, mixed.linears)


@dataclass(frozen=True, kw_only=True)
class Mamba:
    """Mamba-2. As in a delta net, only its two ends take a scale."""

    module: str
    norm: Norm

    def expand(self, tensors: LayerTensors, blocks: Sequence[Block]) -> Iterator[Part]:
        normed = Input([[Linear(f"{self.module}.in_proj")]], "norms")
        yield normed
        yield fold_into("ln_to_mamba", self.module, self.norm, normed, [normed.module])
        mixed = Input([[Linear(f"{self.module}.out_proj")]], "attention")
        yield mixed
        gated_norm = Norm(f"{self.module}.norm")
        yield fold_into("mamba_out", self.module, gated_norm, mixed, [mixed.module])
        yield Branch(self.norm, normed.linears, mixed.linears)
