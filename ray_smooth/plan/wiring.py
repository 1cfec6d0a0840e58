"""Turns the parts of one layer's blocks into its taps, sites and projections."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ray_smooth.errors import SmoothError
from ray_smooth.plan.blocks import Part, Stack
from ray_smooth.plan.experts import ExpertStorage
from ray_smooth.plan.parts import Branch, ExpertLinear, Fold, Heads, Input, Linear, NoFold, Output
from ray_smooth.plan.site import (
    Address,
    Experts,
    Layer,
    Point,
    Projection,
    Site,
    Skipped,
    Slice,
    Tap,
)
from ray_smooth.plan.tensors import DISAGREES, LayerTensors


class Wiring:
    """The taps and sites of one layer, checked against the shapes of its tensors."""

    def __init__(
        self,
        tensors: LayerTensors,
        stack: Stack,
        index: int,
        parts: Sequence[Part],
        vllm: Mapping[str, str] | None,
    ) -> None:
        self.tensors, self._vllm = tensors, vllm
        self._storage = next((part for part in parts if isinstance(part, ExpertStorage)), None)
        outputs = tuple(
            tensors.in_transformers(module)
            for part in parts
            if isinstance(part, Fold | NoFold)
            for module in part.outputs
        )
        self.layer = Layer(tensors.layer, stack.path, index, outputs, self._experts(), stack.stream)
        self.taps: dict[str, Tap] = {}
        self.sites: list[Site | Skipped] = []
        self.projections: dict[str, Projection] = {}
        self.branches = [part for part in parts if isinstance(part, Branch)]
        self._input_taps: dict[str, str] = {}  # by each module that reads one
        self._value_taps: dict[str, str] = {}  # by the module that projects v
        for part in parts:
            match part:
                case Input():
                    self._add_input(part)
                case Output():
                    self._add_output(part)
                case Heads():
                    self._add_heads(part)
                case Fold():
                    self._add_site(part)
                case NoFold():
                    name = f"{tensors.name(part.module)}:{part.applier}"
                    self.sites.append(Skipped(name, part.applier, self.layer, part.reason))

    def gate_up_rows(self) -> list[tuple[Slice, ...]]:
        """The rows of each routed expert's gate, if it has one, and of its up."""
        storage, rows = self._storage, self.tensors.rows
        linears = map(storage.linears, range(storage.count)) if storage else ()
        return [tuple(map(rows, firsts)) for *firsts, _ in linears]

    def _experts(self) -> Experts | None:
        storage, tensors = self._storage, self.tensors
        if storage is None:
            return None
        return Experts(
            name=tensors.name(storage.module),
            count=storage.count,
            router_tensor=f"{tensors.name(storage.router)}.weight",
            module=tensors.in_transformers(storage.module),
            router=tensors.in_transformers(storage.router),
            stacked=storage.stacked + storage.biases,
            transposed=storage.transposed,
            biased=bool(storage.biases),
            weighs_input=storage.weighs_input,
        )

    def _add_site(self, fold: Fold) -> None:
        if not fold.sinks:
            raise SmoothError(f"The applier {fold.applier} needs at least one sink.")
        tensors, sources = self.tensors, self.tensors.outputs(fold.source)
        if fold.power != 1:
            sources = tuple(replace(part, power=fold.power) for part in sources)
        if any(isinstance(tap, Heads | Output) for tap in fold.taps):
            sinks = tuple(part for sink in fold.sinks for part in tensors.outputs(sink))
            taps = [self._tap_name(tap) for tap in fold.taps]
            divides = [taps[-1]]
        else:
            linears = [sink for sink in fold.sinks if isinstance(sink, Linear)]
            if len(linears) < len(fold.sinks):
                raise SmoothError(f"Each sink of the applier {fold.applier} must be a Linear.")
            sinks = tensors.columns(linears)
            taps = [self._tap_name(tap) for tap in fold.taps] or [self._input_of(linears)]
            divides = [taps[-1], *filter(None, [self._value_taps.get(sources[0].module)])]
        tap, ties = self.taps[taps[-1]], fold.ties
        module = fold.sinks[0].module if fold.module is None else fold.module
        site = Site(
            name=f"{tensors.name(module)}:{fold.applier}",
            applier=fold.applier,
            layer=self.layer,
            sources=sources,
            sinks=sinks,
            taps=tuple(taps),
            ties=ties,
            divides=tuple(divides),
            expert=tap.expert,
            source_tap=self._input_taps.get(sources[0].module),
        )
        width = ties.groups * ties.head_dim if ties else tap.width
        for part in site.slices:
            if not width or (part.span.width % width if ties else part.span.width != width):
                raise SmoothError(
                    f"{part.tensor} has {part.span.width} channels, but {site.name} has {width}. "
                    "The config or the architecture disagrees with the tensors."
                )
        self.sites.append(site)

    def _tap_name(self, activation: Input | Output | Heads) -> str:
        return f"{self.tensors.name(activation.module)}.{activation.role}"

    def _input_of(self, linears: Sequence[Linear]) -> str:
        """The tap that the first of these layers reads. It is added if no block has declared it."""
        known = self._input_taps.get(self.tensors.name(linears[0].module))
        return known or self._add_input(Input([[linear] for linear in linears], "norms"))

    def _add_input(self, read: Input) -> str:
        tensors, name, first = self.tensors, self._tap_name(read), read.linears[0]
        columns = tensors.columns(read.linears)
        tap = Tap(
            name=name,
            group=read.group,
            layer=self.layer,
            width=columns[0].span.width,
            readers=tuple(reader for part in columns for reader in part.modules),
            shards=1 if read.group == "norms" else None,
            stream=read.stream or self.layer.stream,
            address=Address(tensors.in_transformers(read.module), "input"),
            vllm=self._in_vllm(read.module, "input"),
        )
        if read.vllm and tap.vllm:
            tap = replace(tap, vllm=read.vllm)
        if self._storage and isinstance(first, ExpertLinear) and not read.at:
            module = self._storage.module  # it exists only inside their module
            address = Address(tensors.in_transformers(module), "experts")
            vllm = self._in_vllm(module, "experts")
            tap = replace(tap, address=address, vllm=vllm, expert=first.expert)
        self.taps[name] = tap
        if tap.expert is None:
            for reader in tap.readers:
                self._input_taps.setdefault(reader, name)
        for fused in read.matrices:
            for linear in fused:
                if linear.quantized:
                    self._add_projection(linear, read, tensors.name(fused[0].module))
        return name

    def _add_projection(self, linear: Linear, read: Input, fused: str) -> None:
        part = self.tensors.rows(linear)
        expert = linear.expert if isinstance(linear, ExpertLinear) else None
        self.projections[part.module] = Projection(
            module=part.module,
            tensor=part.tensor,
            rows=None if expert is None else linear.rows,
            transposed=linear.transposed,
            layer=self.layer,
            address=self.tensors.in_transformers(linear.module),
            tap=self._tap_name(read),
            fused=fused,
            expert=expert,
            aliases=part.aliases,
            share=part.share,
            absorbed=read.absorbed,
            served_as=linear.served_as,
        )

    def _add_output(self, output: Output) -> None:
        weight, name = self.tensors.outputs(output.source)[0], self._tap_name(output)
        self.taps[name] = Tap(
            name=name,
            group="attention",
            layer=self.layer,
            width=weight.span.width,
            readers=(weight.module,),
            shards=1,
            stream=self.layer.stream,
            address=Address(output.module, "output"),
            vllm=None if self._vllm is None else output.vllm,
            role="output",
        )

    def _add_heads(self, heads: Heads) -> None:
        linear, name = heads.linear, self._tap_name(heads)
        rows = self.tensors.rows(linear)
        if rows.span.width != heads.count * heads.head_dim:
            raise SmoothError(
                f"{rows.module} has {rows.span.width} outputs for {heads.role}, but the config "
                f"says {heads.count} heads of {heads.head_dim}. {DISAGREES}"
            )
        address = Address(heads.module, heads.role)
        if heads.output_of:
            address = Address(heads.output_of, "output")
        elif heads.as_projected:
            address = Address(linear.module, "output", linear.rows)
        vllm = self._in_vllm(f"{heads.module}.attn", heads.role)
        if vllm and heads.unzipped_in_vllm:
            vllm = replace(vllm, unzipped=heads.head_dim)
        self.taps[name] = Tap(
            name=name,
            group="attention",
            layer=self.layer,
            width=rows.span.width,
            readers=(self.tensors.name(heads.module), rows.module),
            shards=heads.count,
            stream=heads.stream or self.layer.stream,
            address=address,
            vllm=vllm,
            role=heads.role,
            projected_by=rows.tensor,
        )
        if heads.role == "v":
            self._value_taps[rows.module] = name

    def _in_vllm(self, module: str, point: Point) -> Address | None:
        return None if self._vllm is None else Address(self._vllm.get(module, module), point)
