"""One real forward pass whose layers run in different processes."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ray_smooth.errors import SmoothError
from ray_smooth.modeling.hooks import StopForward
from ray_smooth.plan.site import Layer
from ray_smooth.utils.devices import CPU
from ray_smooth.utils.patching import replaced

# What a layer did: its output, and the content of each list and dict among its arguments.
Effect = tuple[Any, dict[int | str, Any]]


class ReplayedPass:
    """For each layer, `forward` starts anew. The layers in the `history` only repeat their effects.

    So the model's own code carries whatever its layers return or leave in their arguments.
    """

    def __init__(
        self,
        layers: Mapping[Layer, nn.Module],
        forward: Callable[[], Any],
        device: torch.device,
        history: list[Effect],
    ) -> None:
        self._layers, self._forward, self._device, self.history = layers, forward, device, history
        self._on_device = [_copied(effect, device) for effect in history]

    def run_layer(self, layer: Layer) -> None:
        """Add the next layer to the history. It must be loaded."""

        def keep(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            contents = {
                key: list(x) if isinstance(x, list) else dict(x)
                for key, x in _containers(args, kwargs).items()
            }
            self._on_device.append(_copied((output, contents), self._device))
            self.history = [*self.history, _copied((output, contents), CPU)]
            raise StopForward

        earlier = len(self.history)
        hook = self._layers[layer].register_forward_hook(keep, with_kwargs=True)
        with self._replaying(), hook, suppress(StopForward):
            self._forward()
        if len(self.history) == earlier:
            raise SmoothError(f"The model does not run {layer.name}, so it cannot be checked.")

    def output(self) -> Any:
        """What `forward` returns, once every layer has run."""
        with self._replaying():
            return self._forward()

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        with ExitStack() as stubs:
            for module, effect in zip(self._layers.values(), self._on_device, strict=False):
                stubs.enter_context(replaced(module, "forward", partial(self._repeat, effect)))
            yield

    def _repeat(self, effect: Effect, *args: Any, **kwargs: Any) -> Any:
        output, contents = _copied(effect, self._device)  # the model may write to them
        for key, container in _containers(args, kwargs).items():
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents[key])
        return output


def _containers(args: Any, kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
    every: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return {key: x for key, x in every if isinstance(x, list | MutableMapping)}


def _copied(effect: Effect, device: torch.device) -> Effect:
    return tree_map_only(Tensor, lambda x: x.to(device, copy=True), effect)
