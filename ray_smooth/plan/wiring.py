"""Turns one layer's declared blocks into its taps, sites and projections."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from ray_smooth.errors import SmoothError
from ray_smooth.plan.blocks import MLP, Attention, Block, Fold, Linear, MoE, NoNorm, Norm, Stack
from ray_smooth.plan.site import (
    Address,
    Bank,
    Group,
    Layer,
    Projection,
    Site,
    Slice,
    Tap,
    Ties,
    Unfit,
)
from ray_smooth.plan.stacked import Shapes
from ray_smooth.plan.tensors import DISAGREES, ExpertLinear, LayerTensors


class Wiring:
    """The taps and sites of one layer, checked against the shapes of its tensors."""

    def __init__(
        self,
        name: str,
        stack: Stack,
        index: int,
        blocks: Sequence[Block],
        shapes: Shapes,
        vllm: Mapping[str, str] | None,
    ) -> None:
        moe = next((block for block in blocks if isinstance(block, MoE)), None)
        self.tensors = tensors = LayerTensors(name, shapes, moe)
        ends = tuple(tensors.in_transformers(end) for block in blocks for end in _ends(block))
        self.layer = Layer(name, stack.path, index, ends, _bank(moe, tensors) if moe else None)
        self.taps: dict[str, Tap] = {}
        self.sites: list[Site | Unfit] = []
        self.projections: dict[str, Projection] = {}
        self.experts: list[tuple[Slice, Slice]] = []  # each one's gate and up rows
        self._stream, self._vllm, self._blocks = stack.stream, vllm, blocks
        self._values: dict[str, str] = {}  # the tap of each v projection
        for block in blocks:
            if isinstance(block, Attention):
                self._attention(block)
            elif isinstance(block, MLP):
                self._mlp(block)
            elif isinstance(block, MoE):
                self._moe(block)
        for block in blocks:
            if isinstance(block, Fold):
                self._fold(block)

    def _attention(self, block: Attention) -> None:
        tensors = self.tensors
        matrices = [[block.q] if block.cross else [block.q, block.k, block.v]]
        matrices += [_first(b) for b in self._blocks if isinstance(b, MLP) and self._shares_norm(b)]
        self._norm_site("ln_to_qkv", block, self._input_tap(matrices, "norms"), matrices)
        if block.cross:
            self._input_tap([[block.k, block.v]], "norms", stream="source")

        head_dim = tensors.rows(block.q).span.width // block.heads
        q = self._head_tap(block, "q", block.heads, head_dim)
        k = self._head_tap(block, "k", block.kv_heads, head_dim)
        v = self._head_tap(block, "v", block.kv_heads, head_dim)
        keys = tensors.outputs(block.k_norm or block.k)
        queries = tensors.outputs(block.q_norm or block.q)
        groups = min(keys[0].span.width, queries[0].span.width) // head_dim
        self._site("qk", block.module, keys, queries, (q, k), Ties(groups, head_dim, block.rope))

        self._values[tensors.name(block.v.module)] = v
        out, ties = self._input_tap([[block.o]], "attention"), Ties(block.kv_heads, head_dim)
        sinks = tensors.columns([block.o])
        self._site("vo", block.module, tensors.outputs(block.v), sinks, (out,), ties)

    def _mlp(self, block: MLP) -> None:
        if self._shares_norm(block):
            reason = "attention and the MLP read one norm, which ln_to_qkv covers"
            self._unfit("ln_to_mlp", block.module, reason)
        else:
            matrices = [_first(block)]
            self._norm_site("ln_to_mlp", block, self._input_tap(matrices, "norms"), matrices)

        tap = self._input_tap([[block.down]], "down")
        unfit = {"down": "the MLP has no gate", "relu_bridge": "the MLP is gated"}
        if block.gate:
            del unfit["down"]
        elif block.activation == "relu":
            del unfit["relu_bridge"]
        else:
            unfit["relu_bridge"] = f"a scale passes through ReLU only, not {block.activation}"
        for applier in ("down", "relu_bridge"):
            if applier in unfit:
                self._unfit(applier, block.module, unfit[applier])
            else:
                self._bridge(applier, block.module, block.up, block.down, tap)

    def _moe(self, block: MoE) -> None:
        experts = self.tensors.experts(block)
        shared = [Linear(f"{block.shared}.{name}_proj") for name in ("gate", "up", "down")]
        gates = [Linear(n, quantized=False) for n in (block.router, block.shared_gate) if n]
        matrices = [gates, *(mlp[:2] for mlp in [*experts, *[shared] * bool(block.shared)])]
        tap = self._input_tap(matrices, "norms", at=block.module)
        self._norm_site("ln_to_mlp", block, tap, matrices)
        if block.shared:
            tap = self._input_tap([shared[2:]], "down")
            self._bridge("down", block.shared, shared[1], shared[2], tap)
        bank = f"{block.module}.experts"
        address = Address(self.tensors.in_transformers(bank), "experts")
        vllm = self._in_vllm(bank, "experts")
        for number, (gate, up, down) in enumerate(experts):
            tap = self._input_tap([[down]], "experts")
            if self.taps[tap].width != block.size:
                raise SmoothError(
                    f"{self.tensors.name(down.module)} has {self.taps[tap].width} inputs, "
                    f"not {block.size}. {DISAGREES}"
                )
            self.taps[tap] = replace(self.taps[tap], address=address, vllm=vllm, expert=number)
            self._bridge("down", f"{bank}.{number}", up, down, tap)
            self.experts.append((self.tensors.rows(gate), self.tensors.rows(up)))
        self._unfit("relu_bridge", block.module, "the MLP is gated")

    def _fold(self, block: Fold) -> None:
        if not block.sinks:
            raise SmoothError(f"The applier {block.applier} needs at least one sink.")
        sources, first = self.tensors.outputs(block.source), block.sinks[0].module
        reader = self.tensors.name(first)
        known = [
            t.name for t in self.taps.values() if t.address.point == "input" and reader in t.readers
        ]
        tap = known[0] if known else self._input_tap([[sink] for sink in block.sinks], "norms")
        self._site(block.applier, first, sources, self.tensors.columns(block.sinks), (tap,))

    def _shares_norm(self, block: MLP) -> bool:
        return isinstance(block.norm, Norm) and any(
            isinstance(other, Attention) and other.norm == block.norm for other in self._blocks
        )

    def _norm_site(
        self, applier: str, block: Attention | MLP | MoE, tap: str, matrices: list[list[Linear]]
    ) -> None:
        if isinstance(block.norm, NoNorm):
            self._unfit(applier, block.module, block.norm.reason)
        else:
            sinks = self.tensors.columns([linear for fused in matrices for linear in fused])
            self._site(applier, block.module, self.tensors.outputs(block.norm), sinks, (tap,))

    def _bridge(self, applier: str, module: str, up: Linear, down: Linear, tap: str) -> None:
        self._site(applier, module, self.tensors.outputs(up), self.tensors.columns([down]), (tap,))

    def _site(
        self,
        applier: str,
        module: str,
        sources: tuple[Slice, ...],
        sinks: tuple[Slice, ...],
        taps: tuple[str, ...],
        ties: Ties | None = None,
    ) -> None:
        name, tap = f"{self.tensors.name(module)}:{applier}", self.taps[taps[-1]]
        values = self._values.get(sources[0].module) if len(taps) == 1 else None
        divides = (tap.name, values) if values else (tap.name,)
        site = Site(name, applier, self.layer, sources, sinks, taps, ties, divides, tap.expert)
        width = ties.groups * ties.head_dim if ties else tap.width
        for part in site.slices:
            if not width or (part.span.width % width if ties else part.span.width != width):
                raise SmoothError(
                    f"{part.tensor} has {part.span.width} channels, but {site.name} has {width}. "
                    "The config or the architecture disagrees with the tensors."
                )
        self.sites.append(site)

    def _unfit(self, applier: str, module: str, reason: str) -> None:
        name = f"{self.tensors.name(module)}:{applier}"
        self.sites.append(Unfit(name, applier, self.layer, reason))

    def _input_tap(
        self,
        matrices: Sequence[Sequence[Linear]],
        group: Group,
        stream: Literal["source", "target"] | None = None,
        at: str | None = None,
    ) -> str:
        """What the linear layers read. vLLM serves each list of them as one matrix."""
        columns = self.tensors.columns([linear for fused in matrices for linear in fused])
        module = at or matrices[0][0].module
        name = f"{self.tensors.name(module)}.input"
        self.taps[name] = Tap(
            name=name,
            group=group,
            layer=self.layer,
            width=columns[0].span.width,
            readers=tuple(reader for part in columns for reader in part.modules),
            shards=1 if group == "norms" else None,
            stream=stream or self._stream,
            address=Address(self.tensors.in_transformers(module), "input"),
            vllm=self._in_vllm(module, "input"),
        )
        for fused in matrices:
            for linear in filter(lambda linear: linear.quantized, fused):
                self._project(linear, name, self.tensors.name(fused[0].module))
        return name

    def _project(self, linear: Linear, tap: str, fused: str) -> None:
        part = self.tensors.rows(linear)
        expert = linear.expert if isinstance(linear, ExpertLinear) else None
        self.projections[part.module] = Projection(
            module=part.module,
            tensor=part.tensor,
            rows=None if expert is None else linear.rows,
            transposed=linear.transposed,
            layer=self.layer,
            address=self.tensors.in_transformers(linear.module),
            tap=tap,
            fused=fused,
            expert=expert,
            aliases=part.aliases,
        )

    def _head_tap(
        self, block: Attention, point: Literal["q", "k", "v"], heads: int, dim: int
    ) -> str:
        linear: Linear = getattr(block, point)
        norm = {"q": block.q_norm, "k": block.k_norm, "v": None}[point]
        rows, module = self.tensors.rows(linear), self.tensors.name(block.module)
        if rows.span.width != heads * dim:
            raise SmoothError(
                f"{rows.module} has {rows.span.width} outputs for {point}, but the config says "
                f"{heads} heads of {dim}. {DISAGREES}"
            )
        as_projected = point == "v" or not (block.rope or norm)
        name = f"{module}.{point}"
        self.taps[name] = Tap(
            name=name,
            group="attention",
            layer=self.layer,
            width=rows.span.width,
            readers=(module, rows.module),
            shards=heads,
            stream="source" if block.cross and point != "q" else self._stream,
            address=Address(linear.module, "output", linear.rows)
            if as_projected
            else Address(block.module, point),
            vllm=self._in_vllm(f"{block.module}.attn", point),
            head_dim=dim,
        )
        return name

    def _in_vllm(
        self, module: str, point: Literal["input", "q", "k", "v", "experts"]
    ) -> Address | None:
        return None if self._vllm is None else Address(self._vllm.get(module, module), point)


def _first(block: MLP) -> list[Linear]:
    return [linear for linear in (block.gate, block.up) if linear]


def _ends(block: Block) -> list[str]:
    """The modules whose outputs the gate compares."""
    if isinstance(block, MoE):
        return [block.module, *filter(None, [block.shared, block.shared_gate])]
    if isinstance(block, Fold):
        return []
    return [(block.o if isinstance(block, Attention) else block.down).module]


def _bank(block: MoE, tensors: LayerTensors) -> Bank:
    experts = f"{block.module}.experts"
    return Bank(
        tensors.name(experts),
        block.count,
        f"{tensors.name(block.router)}.weight",
        tensors.in_transformers(experts),
        tensors.in_transformers(block.router),
    )
