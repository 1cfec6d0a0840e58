"""Checks a written checkpoint against its original."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Edit, all_finite, fold
from ray_smooth.checkpoint.reader import FLOATS, Checkpoint
from ray_smooth.checkpoint.writer import blocks
from ray_smooth.errors import GateError
from ray_smooth.hf import load_config
from ray_smooth.plan.families import language_config
from ray_smooth.plan.site import Layer
from ray_smooth.quality import gate
from ray_smooth.quality.rebuild import run_layer


def verify_layer(
    layer: Layer,
    source: Checkpoint,
    written: Checkpoint,
    edits: Mapping[str, Sequence[Edit]],
    scales: Mapping[str, Tensor],
    device: torch.device,
) -> dict[str, float]:
    """The unrounded fold must keep the layer's function, and the files must hold its rounding.

    Rounding to bfloat16 alone would hide a wrong channel. `edits` are those of this layer.
    """
    names = [
        n for n, e in source.entries.items() if n.startswith(f"{layer.name}.") and e.dtype in FLOATS
    ]
    original = {name: source.read(name) for name in names}
    for name in edits:
        stored = written.read(name)
        if not all_finite(stored):
            raise GateError(f"The gate failed: the smoothed {name} holds a NaN or an infinity.")
        if not torch.equal(stored, fold(original[name], edits[name], scales).to(stored.dtype)):
            raise GateError(
                f"The gate failed: {name}, as written, is not the rounding of its fold."
            )

    config = language_config(load_config(source.folder))

    def run(dtype: torch.dtype) -> tuple[gate.Outputs, gate.Outputs]:
        def outputs(applied: Mapping[str, Sequence[Edit]]) -> gate.Outputs:
            tensors = {n: fold(t, applied.get(n, ()), scales, dtype) for n, t in original.items()}
            return run_layer(config, layer, tensors, edits, dtype, device)

        return outputs({}), outputs(edits)

    return gate.check(layer.name, run)


def verify_copies(source: Checkpoint, written: Checkpoint, names: Sequence[str]) -> None:
    for name in names:
        pairs = zip(blocks(source, name), blocks(written, name), strict=True)
        if not all(torch.equal(*pair) for pair in pairs):
            raise GateError(f"The gate failed: {name} should be an exact copy, and is not.")
