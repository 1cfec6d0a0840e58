"""One real forward pass that stops before each layer, so that the layer can be loaded."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from queue import SimpleQueue
from typing import Any

from torch import nn

from ray_smooth.errors import SmoothError
from ray_smooth.modeling.hooks import StopForward
from ray_smooth.plan.site import Layer


class PausedPass:
    """Runs `forward` in a thread that waits before each of `layers`. Only one side runs at a time.

    The model's own code carries whatever it passes between layers, such as shared keys and values.
    """

    def __init__(self, layers: Mapping[Layer, nn.Module], forward: Callable[[], Any]) -> None:
        self._go_on: SimpleQueue[bool] = SimpleQueue()
        self._stops: SimpleQueue[Any] = SimpleQueue()  # a layer, the output or an error
        for layer, module in layers.items():
            module.register_forward_pre_hook(partial(self._wait, layer))
        self._thread = threading.Thread(target=self._run, args=(forward,), daemon=True)
        self._thread.start()
        self._at = self._next_stop()

    def run_layer(self, layer: Layer) -> None:
        """Go on through this layer, which must be loaded, and up to the next."""
        self._expect(layer)
        self._go_on.put(True)
        self._at = self._next_stop()

    def output(self) -> Any:
        """What `forward` returned, once every layer has run."""
        self._expect(None)
        return self._at

    def close(self) -> None:
        self._go_on.put(False)
        self._thread.join()

    def _expect(self, layer: Layer | None) -> None:
        if (self._at if isinstance(self._at, Layer) else None) != layer:
            raise SmoothError(
                "The model does not run each of its layers once and in order, so it cannot be "
                "checked one layer at a time."
            )

    def _next_stop(self) -> Any:
        if isinstance(stop := self._stops.get(), BaseException):
            raise stop
        return stop

    def _wait(self, layer: Layer, *_: Any) -> None:
        self._stops.put(layer)
        if not self._go_on.get():
            raise StopForward

    def _run(self, forward: Callable[[], Any]) -> None:
        try:
            self._stops.put(forward())
        except BaseException as error:  # the caller's thread raises it
            self._stops.put(error)
