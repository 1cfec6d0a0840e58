"""Turns one layer's declared blocks into its taps and sites."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from ray_smooth.errors import SmoothError, nearest
from ray_smooth.plan.blocks import MLP, Attention, Block, Fold, Linear, NoNorm, Norm, Stack
from ray_smooth.plan.site import Address, Layer, Site, Slice, Span, Tap, Ties, Unfit

Shapes = Mapping[str, tuple[int, ...]]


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
        ends = [
            b.o if isinstance(b, Attention) else b.down for b in blocks if not isinstance(b, Fold)
        ]
        self.layer = Layer(name, stack.path, index, tuple(end.module for end in ends))
        self.taps: dict[str, Tap] = {}
        self.sites: list[Site | Unfit] = []
        self._stream, self._shapes, self._vllm = stack.stream, shapes, vllm
        self._blocks = blocks
        for block in blocks:
            if isinstance(block, Attention):
                self._attention(block)
            elif isinstance(block, MLP):
                self._mlp(block)
        for block in blocks:
            if isinstance(block, Fold):
                self._fold(block)

    def _attention(self, block: Attention) -> None:
        readers = [block.q] if block.cross else [block.q, block.k, block.v]
        for other in self._blocks:
            if isinstance(other, MLP) and self._shares_norm(other):
                readers += filter(None, [other.gate, other.up])
        self._norm_site("ln_to_qkv", block, readers)
        if block.cross:
            self._input_tap([block.k, block.v], "norms", stream="source")

        head_dim = self._rows(block.q).span.width // block.heads
        q = self._head_tap(block, "q", block.heads, head_dim)
        k = self._head_tap(block, "k", block.kv_heads, head_dim)
        self._head_tap(block, "v", block.kv_heads, head_dim)
        keys = self._outputs(block.k_norm or block.k)
        queries = self._outputs(block.q_norm or block.q)
        groups = min(keys[0].span.width, queries[0].span.width) // head_dim
        self._site("qk", block.module, keys, queries, (q, k), Ties(groups, head_dim, block.rope))

        out = self._input_tap([block.o], "attention")
        ties = Ties(block.kv_heads, head_dim)
        self._site(
            "vo", block.module, self._outputs(block.v), self._columns([block.o]), (out,), ties
        )

    def _mlp(self, block: MLP) -> None:
        if self._shares_norm(block):
            reason = "attention and the MLP read one norm, which ln_to_qkv covers"
            self._unfit("ln_to_mlp", block.module, reason)
        else:
            self._norm_site("ln_to_mlp", block, list(filter(None, [block.gate, block.up])))

        tap = self._input_tap([block.down], "down")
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
                sinks = self._columns([block.down])
                self._site(applier, block.module, self._outputs(block.up), sinks, (tap,))

    def _fold(self, block: Fold) -> None:
        if not block.sinks:
            raise SmoothError(f"The applier {block.applier} needs at least one sink.")
        sources = self._outputs(block.source)
        reader = self._name(block.sinks[0].module)
        known = [
            t.name for t in self.taps.values() if t.address.point == "input" and reader in t.readers
        ]
        tap = known[0] if known else self._input_tap(block.sinks, "norms")
        self._site(
            block.applier, block.sinks[0].module, sources, self._columns(block.sinks), (tap,)
        )

    def _shares_norm(self, block: MLP) -> bool:
        return isinstance(block.norm, Norm) and any(
            isinstance(other, Attention) and other.norm == block.norm for other in self._blocks
        )

    def _norm_site(self, applier: str, block: Attention | MLP, readers: Sequence[Linear]) -> None:
        tap = self._input_tap(readers, "norms")
        if isinstance(block.norm, NoNorm):
            self._unfit(applier, block.module, block.norm.reason)
        else:
            self._site(
                applier, block.module, self._outputs(block.norm), self._columns(readers), (tap,)
            )

    def _site(
        self,
        applier: str,
        module: str,
        sources: tuple[Slice, ...],
        sinks: tuple[Slice, ...],
        taps: tuple[str, ...],
        ties: Ties | None = None,
    ) -> None:
        site = Site(
            self._site_name(module, applier), applier, self.layer, sources, sinks, taps, ties
        )
        width = ties.groups * ties.head_dim if ties else self.taps[taps[0]].width
        for part in site.slices:
            if not width or (part.span.width % width if ties else part.span.width != width):
                raise SmoothError(
                    f"{part.tensor} has {part.span.width} channels, but {site.name} has {width}. "
                    "The config or the architecture disagrees with the tensors."
                )
        self.sites.append(site)

    def _unfit(self, applier: str, module: str, reason: str) -> None:
        self.sites.append(Unfit(self._site_name(module, applier), applier, self.layer, reason))

    def _input_tap(
        self,
        readers: Sequence[Linear],
        group: Literal["norms", "attention", "down"],
        stream: Literal["source", "target"] | None = None,
    ) -> str:
        first, columns = readers[0].module, self._columns(readers)
        name = f"{self._name(first)}.input"
        self.taps[name] = Tap(
            name=name,
            group=group,
            layer=self.layer,
            width=columns[0].span.width,
            readers=tuple(part.module for part in columns),
            shards=1 if group == "norms" else None,
            stream=stream or self._stream,
            address=Address(first, "input"),
            vllm=None if self._vllm is None else Address(self._vllm.get(first, first), "input"),
        )
        return name

    def _head_tap(
        self, block: Attention, point: Literal["q", "k", "v"], heads: int, dim: int
    ) -> str:
        linear: Linear = getattr(block, point)
        norm = {"q": block.q_norm, "k": block.k_norm, "v": None}[point]
        rows = self._rows(linear).span
        if rows.width != heads * dim:
            raise SmoothError(
                f"{self._name(linear.module)} has {rows.width} outputs for {point}, but the config "
                f"says {heads} heads of {dim}. The config disagrees with the tensors."
            )
        as_projected = point == "v" or not (block.rope or norm)
        name = f"{self._name(block.module)}.{point}"
        self.taps[name] = Tap(
            name=name,
            group="attention",
            layer=self.layer,
            width=rows.width,
            readers=(self._name(block.module), self._name(linear.module)),
            shards=heads,
            stream="source" if block.cross and point != "q" else self._stream,
            address=Address(linear.module, "output", linear.rows)
            if as_projected
            else Address(block.module, point),
            vllm=None if self._vllm is None else Address(f"{block.module}.attn", point),
            head_dim=dim,
        )
        return name

    def _columns(self, linears: Sequence[Linear]) -> tuple[Slice, ...]:
        """The input channels of each linear layer. Parts of a fused one count once."""
        parts = {}
        for linear in linears:
            module, axis = self._name(linear.module), -2 if linear.transposed else -1
            span = Span(0, self._shape(f"{module}.weight")[axis])
            parts[module] = Slice(module, f"{module}.weight", axis, span, scored=linear.quantized)
        return tuple(parts.values())

    def _rows(self, linear: Linear) -> Slice:
        module, axis = self._name(linear.module), -1 if linear.transposed else -2
        size = self._shape(f"{module}.weight")[axis]
        span = linear.rows or Span(0, size)
        if span.end > size:
            raise SmoothError(
                f"{module}.weight has {size} outputs, but the config implies at least {span.end}. "
                "The config disagrees with the tensors."
            )
        return Slice(module, f"{module}.weight", axis, span)

    def _outputs(self, source: Linear | Norm) -> tuple[Slice, ...]:
        """The weight and the bias that set a module's output channels."""
        module = self._name(source.module)
        if isinstance(source, Linear):
            weight = self._rows(source)
        else:
            span = Span(0, math.prod(self._shape(f"{module}.weight")))
            weight = Slice(module, f"{module}.weight", None, span, source.offset)
        if f"{module}.bias" in self._shapes:
            return weight, Slice(module, f"{module}.bias", None, weight.span)
        return (weight,)

    def _shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self._shapes:
            inside = [name for name in self._shapes if name.startswith(f"{self.layer.name}.")]
            hint = (
                f"Nearest: {nearest(tensor, inside)}." if inside else "The whole layer is missing."
            )
            raise SmoothError(
                f"The model has no tensor {tensor}, which its architecture needs. {hint}"
            )
        return self._shapes[tensor]

    def _name(self, module: str) -> str:
        return f"{self.layer.name}.{module}"

    def _site_name(self, module: str, applier: str) -> str:
        return f"{self._name(module) if module else self.layer.name}:{applier}"
