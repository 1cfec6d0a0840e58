"""Attributes the KL divergence to the quantized modules, with one backward pass for all of them.

Let each module give `exact + a (quantized - exact)`, with its own gain a. The divergence is near
quadratic in the gains and is 0 where all are 0. So at a = 1 it equals `Σ a ∂KL/∂a / 2`, by Euler's
theorem, and each term of that sum is one module's part.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ray_smooth.evaluation.evaluator import Evaluator, batches, end_module
from ray_smooth.evaluation.predictions import (
    ORIGINAL,
    SMOOTHED,
    blocks,
    counted,
    predict,
    predicted_ids,
)
from ray_smooth.export.selection import Selection
from ray_smooth.export.served import as_served
from ray_smooth.export.tensors import QuantizedModel
from ray_smooth.plan.site import Layer
from ray_smooth.streaming.model import Form, StreamedModel
from ray_smooth.streaming.states import State, States, moved
from ray_smooth.streaming.walk import Forward, LoadedLayer, gradients_in, tracked, walk


def attribute(evaluator: Evaluator, device: torch.device) -> dict[str, float]:
    """Each `Projection.unit`'s part of the KL divergence, summed over the text's positions."""
    original, model = evaluator.run_original(device), evaluator.model(SMOOTHED, device)
    forward = Forward(
        batches(evaluator.text, device),
        lambda layer: as_served(_rounded(evaluator, layer)),
        keeps_inputs=True,
    )
    with evaluator.with_ends(["embedding", "tower"], SMOOTHED, model):
        walk(model, [forward])
    head = evaluator.model(ORIGINAL, device) if evaluator.unrotated else model.twin()
    twin, gains = model.twin(), {}
    with evaluator.with_ends(["embedding", "head"], SMOOTHED, twin) as stack:
        stack.enter_context(evaluator.with_ends(["tower"], SMOOTHED, model))
        for end in evaluator.ends.selection.units.values() if evaluator.ends else ():
            gain = gains[end[0].unit] = torch.ones((), device=device, requires_grad=True)
            blend = partial(_blend, end_module(end[0], twin.model), gain)
            module = end_module(end[0], model.model)
            stack.enter_context(module.register_forward_hook(blend, with_kwargs=True))
        last = _through_head(head, original, model, forward.states)
        backward = _Backward(evaluator, twin, forward.inputs, States(forward.states.batches, last))
        walk(model, [backward], reverse=True)
    return backward.parts | _parts(gains)


def _parts(gains: Mapping[str, Tensor]) -> dict[str, float]:
    return {unit: 0.0 if a.grad is None else float(a.grad) / 2 for unit, a in gains.items()}


def _through_head(
    head: StreamedModel, original: list[State], model: StreamedModel, last: States
) -> Iterator[State]:
    """The gradient of the KL divergence in each sequence's last state."""
    for expected, (inputs, state) in zip(original, last, strict=True):
        expected, state = moved(expected, model.device), tracked(state)
        with torch.enable_grad():
            for block in blocks(head, len(predicted_ids(inputs))):
                chance_TV = predict(head, inputs, expected, block).exp()
                chance_TV *= counted(inputs)[block, None]
                (-(chance_TV * predict(model, inputs, state, block)).sum()).backward()
        yield gradients_in(state)


class _Backward:
    """The `twin` gives the quantized values, and the walk's own model carries the gradients."""

    def __init__(
        self, evaluator: Evaluator, twin: StreamedModel, inputs: dict[Layer, States], last: States
    ) -> None:
        self._evaluator, self._twin, self._inputs, self._gradients = evaluator, twin, inputs, last
        self.parts: dict[str, float] = {}  # by unit

    def visit(self, loaded: LoadedLayer) -> None:
        layer, twin, device = loaded.layer, self._twin, self._twin.device
        rounded = _rounded(self._evaluator, loaded)
        gains = {
            unit: torch.ones((), device=device, requires_grad=True)
            for unit in rounded.selection.units
        }
        with ExitStack() as stack:
            stack.enter_context(loaded.built(as_served(rounded), twin))
            for address, unit in _units_by_module(rounded.selection).items():
                blend = partial(_blend, twin.modules.get(layer, address), gains[unit])
                module = loaded.model.modules.get(layer, address)
                stack.enter_context(module.register_forward_hook(blend, with_kwargs=True))
            exact = Form(rounded.unrounded)
            self._gradients = loaded.backward(self._inputs.pop(layer), self._gradients, exact)
        self.parts = _parts(gains) | self.parts  # in the model's order


def _rounded(evaluator: Evaluator, layer: LoadedLayer) -> QuantizedModel:
    # A quantized KV cache belongs to no module, and its rounding would stop the gradients.
    return evaluator.quantized(layer, SMOOTHED, caches=False)


def _units_by_module(selection: Selection) -> dict[str, str]:
    """The unit of each quantized module of a layer. Its routed experts are one module."""
    return {
        p.layer.experts.module if p.layer.experts and p.expert is not None else p.address: p.unit
        for p in selection.projections
    }


def _blend(
    quantized: nn.Module, gain: Tensor, _: nn.Module, args: Any, kwargs: Any, exact: Tensor
) -> Tensor:
    with torch.no_grad():
        error = quantized(*args, **kwargs) - exact
    return exact + gain * error
