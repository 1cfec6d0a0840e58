"""The gate: runs a layer before and after its folds, through the model's own module.

It takes nothing from the sites but their result, so a wrong site table cannot hide from it.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ray_smooth.errors import GateError

TOLERANCE = 1e-4
LAYER = "layer"

Outputs = Mapping[str, Tensor]


def check(name: str, run: Callable[[torch.dtype], tuple[Outputs, Outputs]]) -> dict[str, float]:
    """Each output's error. `run` gives the outputs before and after, computed in a dtype."""
    # Very large attention logits magnify float32's own rounding. A wrong fold fails in both.
    for dtype in (torch.float32, torch.float64):
        before, after = run(dtype)
        errors = {output: _error(before[output], after[output]) for output in before}
        failed = {output: error for output, error in errors.items() if not error <= TOLERANCE}
        if not failed:
            return errors
    found = ", ".join(f"{error:.2g} at {output}" for output, error in failed.items())
    raise GateError(
        f"The gate failed: smoothing changes what {name} computes, by {found} (the limit is "
        f"{TOLERANCE:g}). A fold does not fit this model: check its architecture file, or leave "
        "the applier out with smooth.skip_appliers."
    )


@torch.no_grad()
def observe(layer: nn.Module, outputs: Sequence[str], call: Callable[[], object]) -> Outputs:
    """The outputs of the layer and of the named submodules, during `call`."""
    seen: dict[str, Tensor] = {}

    def keep(name: str, module: nn.Module, args: Any, output: Any) -> None:
        seen[name] = (output[0] if isinstance(output, tuple | list) else output).clone()

    with ExitStack() as hooks:
        for name, module in {**{n: layer.get_submodule(n) for n in outputs}, LAYER: layer}.items():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        call()
    if silent := [name for name in (*outputs, LAYER) if name not in seen]:
        raise GateError(f"The gate cannot check {silent[0]}, because the model does not call it.")
    return seen


def _error(before: Tensor, after: Tensor) -> float:
    """The worst channel's relative error, so that a large channel cannot hide a small one."""
    before_TC, after_TC = (x.double().flatten(0, -2) for x in (before, after))
    size_C = before_TC.square().sum(0).sqrt()
    size_C = torch.maximum(size_C, size_C.median()).clamp(min=1e-30)
    return float(((after_TC - before_TC).square().sum(0).sqrt() / size_C).max())
