"""Sees what some modules are given in one pass, and the gradients at their inputs and outputs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ray_smooth.modeling.hooks import Find
from ray_smooth.plan.site import Layer


class Probe:
    """One module's. Each tensor has a row for each token.

    A gradient is a new copy whenever it is asked for, and 0 if it never came.
    """

    def __init__(self) -> None:
        self.arguments: list[Tensor] = []
        self._gradients: dict[str, Tensor] = {}

    @property
    def at_input(self) -> Tensor:
        """Only the part that comes through this module, of all that read its input."""
        return self._gradient("input")

    @property
    def at_output(self) -> Tensor:
        return self._gradient("output")

    def before(self, _: Any, args: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self.arguments = [x.detach().flatten(0, -2) for x in args]
        own = args[0].view_as(args[0]).requires_grad_()  # a first layer's has no gradient yet
        self._watch("input", own)
        return own, *args[1:]

    def after(self, _: Any, args: Any, output: Tensor) -> Tensor:
        own = output.clone()  # a view would lose its hook if the model changed it in place
        self._watch("output", own)
        return own

    def _watch(self, side: str, x: Tensor) -> None:
        gradients = self._gradients
        gradients[side] = x.new_zeros(()).expand(x.shape)
        x.register_hook(lambda gradient: gradients.update({side: gradient}))

    def _gradient(self, side: str) -> Tensor:
        return self._gradients[side].flatten(0, -2).float().nan_to_num(0, 0, 0)


@contextmanager
def probing(probes: dict[str, Probe], find: Find, layer: Layer) -> Iterator[None]:
    """`probes` are by their modules' addresses."""
    with ExitStack() as hooks:
        for address, probe in probes.items():
            module = find(layer, address)
            hooks.enter_context(module.register_forward_pre_hook(probe.before))
            hooks.enter_context(module.register_forward_hook(probe.after))
        yield
