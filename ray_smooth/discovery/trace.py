"""Runs a layer forward and backward, and records what each of its weighted modules did.

A channel's *charge* is Σ x · ∂L/∂x over the tokens: how the loss L moves if the channel is scaled.
Dividing one channel and multiplying another changes nothing exactly when their charges are equal.
"""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

from ray_smooth.gate.probe import probing
from ray_smooth.modeling.hooks import StopForward
from ray_smooth.plan.site import Layer

_LOSSES = 4  # each channel's signature has one charge for each


@dataclass
class Call:
    """One module's run. A signature is None where no gradient reaches."""

    name: str  # transformers', relative to the layer
    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    from_layer: bool  # whether its input depends on the layer's own
    output: Any = None
    input_signature_CK: Tensor | None = None
    output_signature_CK: Tensor | None = None

    @property
    def input(self) -> Tensor:
        tensor: Tensor = self.args[0]
        return tensor

    @property
    def transposed(self) -> bool:
        return isinstance(self.module, Conv1D)

    @property
    def is_norm(self) -> bool:
        weight = getattr(self.module, "weight", None)
        return weight is not None and (weight.dim() == 1 or "Norm" in type(self.module).__name__)

    @property
    def is_matrix(self) -> bool:
        """Whether it multiplies its input by its weight, as a linear layer or a router does."""
        weight = getattr(self.module, "weight", None)
        if self.is_norm or weight is None or weight.dim() != 2:
            return False
        return bool(self.input.shape[-1] == weight.shape[not self.transposed])

    @property
    def outputs(self) -> int:
        weight = self.module.weight
        return int(weight.numel() if self.is_norm else weight.shape[self.transposed])

    def reads(self, x: Tensor) -> bool:
        return self.input.numel() == x.numel() and torch.equal(self.input.flatten(), x.flatten())


def trace(model: Any, layer: Layer) -> list[Call]:
    """The modules that ran once on a float input, in the order in which they started."""
    module, calls = model.get_submodule(layer.first), []
    running: dict[str, Call] = {}
    results: list[Tensor] = []

    def begin(name: str, part: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point()):
            return None
        # A copy of its own, so that the gradient tells this reader from the others.
        x = args[0].clone() if args[0].requires_grad else args[0].clone().requires_grad_()
        running[name] = Call(name, part, (x, *args[1:]), kwargs, args[0].requires_grad)
        calls.append(running[name])
        return (x.clone(), *args[1:]), kwargs

    def end(name: str, _: nn.Module, args: Any, output: Any) -> Any:
        if (call := running.pop(name, None)) and isinstance(output, Tensor):
            call.output = output
            return output.clone()  # the model may go on in place
        return None

    def finish(_: nn.Module, args: Any, output: Any) -> None:
        results.extend(x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad)
        raise StopForward

    with ExitStack() as hooks, torch.enable_grad():
        for name, part in module.named_modules():
            if name and next(part.parameters(), None) is not None:
                hook = partial(begin, name)
                hooks.enter_context(part.register_forward_pre_hook(hook, with_kwargs=True))
                hooks.enter_context(part.register_forward_hook(partial(end, name)))
        hooks.enter_context(module.register_forward_hook(finish))
        with probing(model, layer) as run, suppress(StopForward):
            run()
        names = [call.name for call in calls]
        once = [call for call in calls if names.count(call.name) == 1]
        _sign(once, results)
    return once


def _sign(calls: list[Call], results: list[Tensor]) -> None:
    places = [(call, "input_signature_CK", call.input, call.input.shape[-1]) for call in calls]
    for call in calls:
        weighted = call.is_norm or call.is_matrix
        if weighted and call.output is not None and not call.output.numel() % call.outputs:
            places.append((call, "output_signature_CK", call.output, call.outputs))
    places = [place for place in places if place[2].requires_grad and place[2].numel()]
    if not places or not results:
        return
    random, tensors = torch.Generator().manual_seed(0), [place[2] for place in places]
    gradients = [
        torch.autograd.grad(
            results,
            tensors,
            [torch.randn(y.shape, generator=random).to(y) for y in results],
            retain_graph=True,
            allow_unused=True,
        )
        for _ in range(_LOSSES)
    ]
    for (call, field, x, width), own in zip(places, zip(*gradients, strict=True), strict=True):
        if own[0] is not None:
            charges = [(x.detach().double() * g).reshape(-1, width).sum(0) for g in own]
            setattr(call, field, torch.stack(charges, 1))
