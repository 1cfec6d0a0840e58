"""Checks a written checkpoint against its original."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ray_smooth.checkpoint.build import build_layer, one_layer
from ray_smooth.checkpoint.fold import Edit, all_finite, fold
from ray_smooth.checkpoint.reader import Checkpoint
from ray_smooth.checkpoint.writer import blocks
from ray_smooth.errors import GateError
from ray_smooth.hf import load_config
from ray_smooth.plan import sizes
from ray_smooth.plan.families import language_config
from ray_smooth.plan.site import Bank, Layer
from ray_smooth.plan.stacked import whole_name
from ray_smooth.quality import gate
from ray_smooth.quality.probe import run_layer

_ROUTING_BIASES = ("expert_bias", "e_score_correction_bias")


def verify_layer(
    layer: Layer,
    source: Checkpoint,
    written: Checkpoint | None,
    edits: Mapping[str, Sequence[Edit]],
    scales: Mapping[str, Tensor],
    device: torch.device,
) -> dict[str, float]:
    """The unrounded fold must keep the layer's function, and the files must hold its rounding.

    Rounding to bfloat16 alone would hide a wrong channel. `edits` are those of this layer.
    """
    config = language_config(load_config(source.folder, source.trusted))

    def folded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        result = fold(tensor, edits.get(name, ()), scales, dtype)
        if name in edits and dtype == torch.float32:
            _verify_rounding(name, result.to(tensor.dtype), written)
        return result

    def check(names: Sequence[str], experts: range | None) -> dict[str, float]:
        original = {name: source.read(name) for name in names}
        small = one_layer(config, layer.index, None if experts is None else len(experts))

        def outputs(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> gate.Outputs:
            if layer.bank and experts:
                tensors = dict(_renumbered(tensors, layer.bank, experts))
            model = build_layer(small, layer, tensors, edits, dtype).to(device)
            return run_layer(model, layer, experts.start if experts else 0)

        def run(dtype: torch.dtype) -> tuple[gate.Outputs, gate.Outputs]:
            after = outputs({n: folded(n, t, dtype) for n, t in original.items()}, dtype)
            return outputs({n: t.to(dtype) for n, t in original.items()}, dtype), after

        return gate.check(layer.name, run)

    return gate.worst(check(*group) for group in _groups(layer, source))


def _verify_rounding(name: str, rounded: Tensor, written: Checkpoint | None) -> None:
    stored = written.read(name) if written else rounded
    if not all_finite(stored):
        raise GateError(f"The gate failed: the smoothed {name} holds a NaN or an infinity.")
    if not _same_bytes(stored, rounded):
        raise GateError(f"The gate failed: {name}, as written, is not the rounding of its fold.")


def _same_bytes(one: Tensor, other: Tensor) -> bool:
    one, other = (x.reshape(-1).view(torch.uint8) for x in (one, other))
    word = torch.int64 if len(one) % 8 == 0 == len(other) % 8 else torch.uint8  # far faster
    return torch.equal(one.view(word), other.view(word))


def _groups(layer: Layer, source: Checkpoint) -> Iterator[tuple[list[str], range | None]]:
    """The layer's tensors, with its experts a few at a time: all would not fit in memory."""
    names = source.layer(layer.name)
    if not layer.bank:
        yield names, None
        return
    count, owners = layer.bank.count, {name: _expert_of(name, layer.bank) for name in names}
    routed = sum(math.prod(source.shapes[n]) for n, owner in owners.items() if owner is not None)
    groups = max(min(routed // sizes.GATE_EXPERT_ELEMENTS, count // 2), 1)
    for start, stop in pairwise(count * group // groups for group in range(groups + 1)):
        yield [n for n, e in owners.items() if e is None or start <= e < stop], range(start, stop)


def _expert_of(name: str, bank: Bank) -> int | None:
    found = re.match(rf"{re.escape(bank.name)}\.(\d+)\.", name)
    return int(found[1]) if found else whole_name(name)[1]


def _renumbered(
    tensors: Mapping[str, Tensor], bank: Bank, experts: range
) -> Iterator[tuple[str, Tensor]]:
    """The tensors of a layer that has these experts alone."""
    for name, tensor in tensors.items():
        if name == bank.router_tensor or name.endswith(_ROUTING_BIASES):
            yield name, tensor[experts.start : experts.stop]
        elif (expert := _expert_of(name, bank)) is not None:
            old, new = (f"{bank.name}.{number}." for number in (expert, expert - experts.start))
            yield name.replace(old, new), tensor
        else:
            yield name, tensor


def verify_copies(source: Checkpoint, written: Checkpoint, names: Sequence[str]) -> None:
    for name in names:
        pairs = zip(blocks(source, name), blocks(written, name), strict=True)
        if not all(_same_bytes(*pair) for pair in pairs):
            raise GateError(f"The gate failed: {name} should be an exact copy, and is not.")


def verify_written(written: Checkpoint, expected: Mapping[str, Tensor]) -> None:
    for name, values in expected.items():
        if not _same_bytes(written.read_bytes(name), values):
            raise GateError(f"The gate failed: the exported {name} is not what was computed.")
