"""Turns the trace of a layer into blocks. Their folds have yet to be proved."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ray_smooth.discovery.experts import Mixture, find_mixture
from ray_smooth.discovery.matching import Match, match
from ray_smooth.discovery.naming import applier_of, block_of, in_attention
from ray_smooth.discovery.specimen import Specimen
from ray_smooth.discovery.trace import Call, trace
from ray_smooth.gate.probe import TOKENS
from ray_smooth.plan.blocks import NoNorm
from ray_smooth.plan.mixtures import MoE
from ray_smooth.plan.names import expert_number, is_router
from ray_smooth.plan.parts import Linear, Norm
from ray_smooth.plan.readers import Readers

_MOST_HEADS = 64
NO_SOURCE = NoNorm("no norm or linear layer passes a scale to this input, and to nothing else")


@dataclass(frozen=True)
class Description:
    """A layer's blocks, and transformers' names for the modules that it renames."""

    blocks: tuple[Readers | MoE, ...]
    renames: dict[str, str]


@dataclass(frozen=True)
class _Source:
    call: Call
    part: Linear | Norm
    match: Match


def describe(specimen: Specimen) -> Description:
    model = specimen.build(specimen.tensors)
    return _Describer(specimen, model).describe()


class _Describer:
    def __init__(self, specimen: Specimen, model: Any) -> None:
        self._specimen, self._layer = specimen, model.get_submodule(specimen.layer.first)
        self._calls = trace(model, specimen.layer)
        self._order = {call.name: number for number, call in enumerate(self._calls)}
        weighted = (call for call in self._calls if call.is_matrix or call.is_norm)
        self._stored = {call.name: specimen.stored_as(call.module) for call in weighted}
        self._mixture = find_mixture(self._calls, specimen)
        self._groups = self._group_readers()

    def describe(self) -> Description:
        blocks: list[Readers | MoE] = []
        mixture, groups, renames = self._mixture, self._groups, {}
        if mixture:
            block, taken = self._moe(mixture)
            groups = [group for group in groups if not any(group is other for other in taken)]
            renames = mixture.renames
        for group in groups:
            if any(map(self._is_quantized, group)):
                blocks.append(self._readers(group))
        if mixture:
            earlier = sum(self._start(b) < self._order[mixture.router.name] for b in blocks)
            blocks.insert(earlier, block)
        for name, parts in self._stored.items():
            if self._calls[self._order[name]].is_matrix:
                renames |= {part.module: name for part in parts}
        return Description(tuple(_with_unique_names(blocks)), innermost_first(renames))

    def _start(self, block: Any) -> int:
        first = block.linears[0].module
        names = (n for n, parts in self._stored.items() if first in [p.module for p in parts])
        return self._order[next(names)]

    def _group_readers(self) -> list[list[Call]]:
        """The matrices, and any experts, by the activation that they read.

        This goes by values and not by gradients, which an indexer does not get.
        """
        groups: list[list[Call]] = []
        mixture = self._mixture
        for call in self._calls:
            x = call.input
            if mixture and call is mixture.experts:
                x = mixture.router.input if mixture.block.weighs_input else x
            elif not (call.is_matrix and self._stored[call.name] and _sees_every_token(call)):
                continue
            group = next((group for group in groups if group[0].reads(x)), None)
            groups.append([call]) if group is None else group.append(call)
        return groups

    def _group_of(self, call: Call) -> list[Call]:
        return next((g for g in self._groups if any(other is call for other in g)), [])

    def _source(self, group: Sequence[Call]) -> _Source | None:
        """The nearest earlier module whose output has the charges of the group's input."""
        signatures = [c.input_signature_CK for c in group if c.input_signature_CK is not None]
        if not signatures:
            return None
        read_CK = torch.stack(signatures).sum(0)
        for call in reversed(self._calls[: self._order[group[0].name]]):
            if call.output_signature_CK is None or expert_number(call.name) is not None:
                continue
            found = match(call.output_signature_CK, read_CK)
            if found and (part := self._as_source(call, found)):
                return _Source(call, part, found)
        return None

    def _as_source(self, call: Call, found: Match) -> Linear | Norm | None:
        span, parts = found.span, self._stored[call.name]
        if call.is_norm:
            whole = len(parts) == 1 and span.width == call.outputs
            return Norm(parts[0].module, _offset(call)) if whole else None
        for part in parts:
            rows = call.outputs if call.transposed else part.rows
            if part.start <= span.start and span.end <= part.start + rows:
                own = None if span.width == rows else replace(span, start=span.start - part.start)
                return Linear(part.module, own, call.transposed)
        return None

    def _is_quantized(self, call: Call) -> bool:
        """Routers and indexers are not, since a small error changes what they choose.

        Nor are narrow gates with one output for each head, which servers have no kernels for.
        """
        if not call.is_matrix:
            return False
        narrow = call.outputs <= min(_MOST_HEADS, call.input.shape[-1] // 16)
        if narrow and not in_attention(self._layer, call.name):
            return False
        plain = isinstance(call.module, nn.Linear | Conv1D) and call.output is not None
        return plain and call.input_signature_CK is not None and not is_router(call.name)

    def _linears(self, calls: Sequence[Call]) -> list[Linear]:
        return [
            Linear(part.module, transposed=call.transposed, quantized=self._is_quantized(call))
            for call in calls
            for part in self._stored[call.name]
        ]

    def _readers(self, group: Sequence[Call]) -> Readers:
        linears = self._linears(group)
        cross = self._specimen.layer.stream == "target" and not group[0].from_layer
        if not (source := self._source(group)):
            return Readers(linears=linears, source=NO_SOURCE, cross=cross)
        block = f"{block_of([group[0].name])}.".removeprefix(".")
        later = self._calls[self._order[group[-1].name] + 1 :]
        ends_block = not any(call.is_matrix and call.name.startswith(block) for call in later)
        gated = (
            len(self._group_of(source.call)) > 1 or source.call.outputs > source.match.span.width
        )
        gated &= source.match.power == 1  # a squared ReLU, beside which a router may read
        applier = applier_of(self._layer, source.call, group, gated, ends_block)
        return Readers(
            applier=applier or _own_name(source.part, linears),
            module=block_of([linear.module for linear in linears]),
            source=source.part,
            linears=linears,
            ties=source.match.ties,
            power=source.match.power,
        )

    def _moe(self, mixture: Mixture) -> tuple[MoE, list[list[Call]]]:
        """The block, and the groups of readers that it covers."""
        block, group = mixture.block, self._group_of(mixture.experts)
        taken, known = [group], [mixture.experts, mixture.router]
        source = self._source(group)
        if source and isinstance(source.part, Linear) and mixture.experts.reads(source.call.output):
            block, group = replace(block, latent=source.part.module), self._group_of(source.call)
            taken.append(group)
            known.append(source.call)
            source = self._source(group)
        others = [call for call in group if not any(call is other for other in known)]
        block = replace(
            block,
            norm=source.part if source and isinstance(source.part, Norm) else NO_SOURCE,
            readers=self._linears(others),
            router_reads_norm=any(call is mixture.router for call in group),
        )
        return block, taken


def innermost_first(renames: Mapping[str, str]) -> dict[str, str]:
    """The names that change, in the order in which they have to be tried."""
    changed = ((old, new) for old, new in renames.items() if old != new)
    return dict(sorted(changed, key=lambda pair: -pair[0].count(".")))


def _sees_every_token(call: Call) -> bool:
    return call.input.numel() == TOKENS * call.input.shape[-1] and expert_number(call.name) is None


@torch.no_grad()
def _offset(norm: Call) -> float:
    """1 for a norm that multiplies by 1 + w, and so gives something when w and its bias are 0."""
    zeros = {name: torch.zeros_like(x) for name, x in norm.module.named_parameters(recurse=False)}
    return float(torch.func.functional_call(norm.module, zeros, norm.args, norm.kwargs).any())


def _own_name(source: Linear | Norm | NoNorm, linears: Sequence[Linear]) -> str:
    assert not isinstance(source, NoNorm)
    return "_to_".join(part.module.rpartition(".")[2] for part in (source, linears[0]))


def _with_unique_names(blocks: Sequence[Readers | MoE]) -> Iterator[Readers | MoE]:
    taken = {(block.module, "ln_to_mlp") for block in blocks if isinstance(block, MoE)}
    for block in blocks:
        if isinstance(block, Readers) and block.module is not None:
            if (block.module, block.applier) in taken:
                block = replace(block, module=block.linears[0].module)
            taken.add((str(block.module), block.applier))
        yield block
