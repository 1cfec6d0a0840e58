"""A layer as a walk's visitors get it, and the walk that stays in one process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ray_smooth.plan.site import Layer
from ray_smooth.streaming.expert_groups import ExpertGroups
from ray_smooth.streaming.model import AS_STORED, Form, StreamedModel
from ray_smooth.streaming.states import Batch, State, States, moved
from ray_smooth.streaming.tensors import LayerTensors
from ray_smooth.utils.devices import CPU


@dataclass(frozen=True)
class LoadedLayer:
    """A layer whose tensors have been read. Each call builds it anew, in the form that it gets."""

    model: StreamedModel
    layer: Layer
    tensors: LayerTensors

    def built(
        self, form: Form, twin: StreamedModel | None = None
    ) -> AbstractContextManager[ExpertGroups | None]:
        """Fill the layer's shell, in the walk's own model or in a twin of it."""
        return (twin or self.model).loaded(self.layer, self.tensors, form)

    @torch.no_grad()
    def run(self, states: States, form: Form = AS_STORED) -> States:
        def passes() -> Iterator[State]:
            return (self.model.advance(self.layer, *one) for one in states)

        with self.built(form) as groups, ExitStack() as stack:
            # Groups of experts go outside and batches inside, so the batches run up to them first.
            calls = groups.calls(passes()) if groups else []
            stack.enter_context(form.watch(self.model.modules.get, self.layer))
            if groups:
                stack.enter_context(groups.answering(calls, form.look))
            return States(states.batches, passes())

    def pass_on(
        self, batches: Sequence[Batch], states: Sequence[State] | None, form: Form
    ) -> list[State]:
        """The same, for states that come from another worker and go to the next."""
        return [moved(state, CPU) for _, state in self.run(States(batches, states), form)]

    @torch.enable_grad()
    def backward(self, inputs: States, gradients: States, form: Form = AS_STORED) -> States:
        """A loss's gradients in the layer's `inputs`, from its `gradients` in the outputs."""

        def back(batch: Batch, state: State, later: State) -> State:
            state = tracked(state)
            outputs = self.model.advance(self.layer, batch, state)
            pairs = zip(tree_leaves(outputs), tree_leaves(later), strict=True)
            terms = [(x * g).sum() for x, g in pairs if isinstance(g, Tensor) and x.requires_grad]
            if terms:
                torch.stack(terms).sum().backward()
            return gradients_in(state)

        with self.built(form):
            pairs = zip(inputs, gradients, strict=True)
            return States(inputs.batches, (back(*one, later) for one, (_, later) in pairs))


class Visitor(Protocol):
    def visit(self, layer: LoadedLayer) -> None: ...


def walk(
    model: StreamedModel,
    visitors: Sequence[Visitor],
    reverse: bool = False,
    last: Layer | None = None,
) -> None:
    """Hand each layer to every visitor in turn. The layers after `last` are left out."""
    layers = model.source.layers
    layers = layers[: layers.index(last) + 1] if last else layers
    for layer in reversed(layers) if reverse else layers:
        loaded = LoadedLayer(model, layer, model.read(layer))
        for visitor in visitors:
            visitor.visit(loaded)
        del loaded  # before the next one is read


class Forward:
    """A visitor that takes batches through the layers. `form` gives each layer's."""

    def __init__(
        self,
        batches: Sequence[Batch],
        form: Callable[[LoadedLayer], Form],
        keeps_inputs: bool = False,
    ) -> None:
        self.states, self._form, self._keeps_inputs = States(batches), form, keeps_inputs
        self.inputs: dict[Layer, States] = {}  # for a backward walk

    def visit(self, layer: LoadedLayer) -> None:
        if self._keeps_inputs:
            self.inputs[layer.layer] = self.states
        self.states = layer.run(self.states, self._form(layer))


def tracked(state: State) -> State:
    """The same state, in whose floats a backward pass leaves its gradients."""
    return tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), state)


def gradients_in(state: State) -> State:
    return tree_map_only(Tensor, lambda x: x.grad, state)
