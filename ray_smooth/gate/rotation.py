"""The gate for a rotation. Given x R, a rotated layer must give y R, where the original gave y."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ray_smooth.checkpoint.rotated import RotatedWeights
from ray_smooth.checkpoint.rotation_matrix import rotate
from ray_smooth.checkpoint.writer import checksum
from ray_smooth.errors import GateError
from ray_smooth.gate import layer as gate
from ray_smooth.gate.groups import GatedLayer
from ray_smooth.modeling.loading import load_config
from ray_smooth.modeling.one_layer import build_ends
from ray_smooth.plan.configs import one_layer
from ray_smooth.plan.site import Layer

_WHAT = "the rotation changes"
_CURE = "This model uses its residual stream in a way that its family does not. Remove rotate=true."


def verify_layer(rotated: RotatedWeights, layer: Layer, names: Sequence[str]) -> dict[str, float]:
    """Each output's error, before any rounding."""
    basis, gated = partial(rotate, seed=rotated.seed), GatedLayer(layer, rotated.source, names)

    def before(dtype: torch.dtype) -> gate.Outputs:
        outputs = gated.run(lambda _, stored: stored, dtype)
        width = outputs[gate.LAYER].shape[-1]
        return {
            name: basis(y) if y.shape[-1] == width and not _is_score(name) else y
            for name, y in outputs.items()
        }

    def after(dtype: torch.dtype) -> gate.Outputs:
        return gated.run(partial(rotated.apply, dtype=dtype), dtype, basis)

    return gate.worst(gate.compare(layer.name, before, after, _WHAT, _CURE))


def _is_score(output: str) -> bool:
    """Whether it has a channel for each expert or key, of which there may be any number."""
    return output.partition(".")[0] in (gate.ROUTER, gate.RANKING)


@torch.no_grad()
def verify_ends(rotated: RotatedWeights, device: torch.device) -> dict[str, float]:
    """The same for the embedding, the last norm and the head, with their first few tokens."""
    source = rotated.source
    config = one_layer(load_config(source.folder, source.trusted), 0)
    config.tie_word_embeddings, tokens = False, config.vocab_size

    def start(name: str) -> Tensor:
        if len(source.shapes[stored := rotated.stored_name(name)]) == 1:
            return source.read(stored)
        return next(source.row_blocks(stored))[1][:tokens]

    def run(is_rotated: bool, dtype: torch.dtype) -> gate.Outputs:
        tensors = {name: start(name) for name in rotated.rotation.ends}
        if is_rotated:
            tensors = {name: rotated.apply(name, x, dtype) for name, x in tensors.items()}
        model = build_ends(config, tensors, dtype, head=True).to(device)
        embedding = model.get_input_embeddings()
        x_TC = embedding(torch.arange(tokens, device=device))
        # Neither `base_model` nor `get_decoder()` finds this in Llama 4.
        base = next(module for module in model.modules() if embedding in module.children())
        norm = base.get_submodule(rotated.rotation.last_norm)
        logits_TV = model.get_output_embeddings()(norm(x_TC))
        return {"embedding": x_TC if is_rotated else rotate(x_TC, rotated.seed), "head": logits_TV}

    before, after = partial(run, False), partial(run, True)
    return gate.compare("the model around its layers", before, after, _WHAT, _CURE)


def verify_written(rotated: RotatedWeights, written: Mapping[str, int]) -> None:
    """Raise unless each tensor that the rotation changes has the checksum of that rounding."""
    for name in filter(rotated.changes, written):
        expected = 0
        for _, block in rotated.blocks(name):
            expected = checksum(block, expected)
        if written[name] != expected:
            raise GateError(
                f"The gate failed: {name}, as written, is not the rounding of its rotation."
            )
