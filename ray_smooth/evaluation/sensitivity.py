"""Attributes the KL divergence to the quantized modules, with one backward pass for all of them.

Let each module give `exact + a (quantized - exact)`, with its own gain a. The divergence is near
quadratic in the gains and is 0 where all are 0. So at a = 1 it equals `Σ a ∂KL/∂a / 2`, by Euler's
theorem, and each term of that sum is one module's part.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ray_smooth.evaluation.evaluator import Evaluator
from ray_smooth.evaluation.predictions import ORIGINAL, SMOOTHED, blocks, predict, predicted_ids
from ray_smooth.export.selection import Selection
from ray_smooth.export.served import Overflow, loaded_quantized
from ray_smooth.export.tensors import QuantizedModel
from ray_smooth.plan.site import Layer
from ray_smooth.streaming.model import State

Gradients = list[Tensor | None]  # for each floating-point tensor of a state


def attribute(evaluator: Evaluator, device: torch.device) -> dict[str, float]:
    """Each `Projection.unit`'s part of the KL divergence, summed over the text's positions."""
    original = evaluator.run(ORIGINAL, device).states
    passes = _Passes(evaluator, device)
    history = passes.forward()
    gradients = passes.through_head(original, history.pop())
    for layer in reversed(evaluator.layers):
        gradients = passes.through_layer(layer, history.pop(), gradients)
    return passes.parts


class _Passes:
    """The quantized model gives the values, and its unquantized twin carries the gradients."""

    def __init__(self, evaluator: Evaluator, device: torch.device) -> None:
        self._evaluator, self._device, self._batches = evaluator, device, evaluator.batches(device)
        self._quantized = evaluator.model(SMOOTHED, device)
        self._exact = self._quantized.twin()
        self.parts: dict[str, float] = {}  # by unit

    @torch.no_grad()
    def forward(self) -> list[list[State]]:
        """Each sequence's state before each layer, and after the last. They wait on the CPU."""
        states: list[State] = [{} for _ in self._batches]
        model, history = self._quantized, [_copied(states, "cpu")]
        for layer in self._evaluator.layers:
            with loaded_quantized(
                model, layer, model.read(layer), self._rounded(layer), Overflow()
            ):
                for inputs, state in zip(self._batches, states, strict=True):
                    model.advance(layer, inputs, state)
            history.append(_copied(states, "cpu"))
        return history

    @torch.enable_grad()
    def through_head(self, original: list[State], last: list[State]) -> list[Gradients]:
        """The gradient of the KL divergence in each sequence's last state."""
        head, found = self._exact, []
        if self._evaluator.unrotated:
            head = self._evaluator.model(ORIGINAL, self._device)
        for inputs, expected, saved in zip(self._batches, original, last, strict=True):
            expected, state = _copied(expected, self._device), self._tracked(saved)
            for block in blocks(head, len(predicted_ids(inputs))):
                chance_TV = predict(head, inputs, expected, block).exp()
                (-(chance_TV * predict(self._exact, inputs, state, block)).sum()).backward()
            found.append([x.grad for x in _floats(state)])
        return found

    @torch.enable_grad()
    def through_layer(
        self, layer: Layer, before: list[State], gradients: list[Gradients]
    ) -> list[Gradients]:
        """Take the gradients back through a layer, and find its units' parts."""
        model, rounded, device = self._quantized, self._rounded(layer), self._device
        gains = {
            unit: torch.ones((), device=device, requires_grad=True)
            for unit in rounded.selection.units
        }

        def unrounded(name: str, tensor: Tensor) -> Tensor:
            return rounded.unrounded(name, tensor.to(device))

        tensors, found = self._exact.read(layer), []
        with ExitStack() as stack:
            stack.enter_context(loaded_quantized(model, layer, tensors, rounded, Overflow()))
            stack.enter_context(self._exact.loaded(layer, tensors, unrounded))
            for address, unit in _units_by_module(rounded.selection).items():
                blend = partial(_blend, model.modules.get(layer, address), gains[unit])
                module = self._exact.modules.get(layer, address)
                stack.enter_context(module.register_forward_hook(blend, with_kwargs=True))
            for inputs, saved, later in zip(self._batches, before, gradients, strict=True):
                state = self._tracked(saved)
                leaves = _floats(state)
                self._exact.advance(layer, inputs, state)
                pairs = zip(_floats(state), later, strict=True)
                terms = [(x * g).sum() for x, g in pairs if g is not None and x.requires_grad]
                if terms:
                    torch.stack(terms).sum().backward()
                found.append([x.grad for x in leaves])
        parts = {unit: 0.0 if a.grad is None else float(a.grad) / 2 for unit, a in gains.items()}
        self.parts = parts | self.parts  # in the model's order
        return found

    def _rounded(self, layer: Layer) -> QuantizedModel:
        # A quantized KV cache belongs to no module, and its rounding would stop the gradients.
        return self._evaluator.quantized(layer, SMOOTHED, caches=False)

    def _tracked(self, saved: State) -> State:
        state = _copied(saved, self._device)
        for x in _floats(state):
            x.requires_grad_()
        return state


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


def _copied(tree: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda x: x.detach().to(device), tree)


def _floats(state: State) -> list[Tensor]:
    return [x for x in tree_leaves(state) if isinstance(x, Tensor) and x.is_floating_point()]
