"""Attaches taps to a torch model that is laid out as transformers does it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ray_smooth.errors import SmoothError
from ray_smooth.plan.layout import find_prefix
from ray_smooth.plan.site import Layer, Tap
from ray_smooth.scales.channels import as_matrix

Feed = Callable[[Tap, Tensor], None]


class Modules:
    """Finds a layer's modules in a built model, whose prefix may differ from the checkpoint's."""

    def __init__(self, model: nn.Module, stack: str, base: str) -> None:
        self._modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self._prefix = find_prefix(self._modules, stack, base)

    def get(self, layer: Layer, relative: str) -> nn.Module:
        name = f"{self._prefix}{layer.stack}.{layer.index}.{relative}".removesuffix(".")
        if name not in self._modules:
            raise SmoothError(
                f"The engine's model has no module {name}, which the architecture names."
            )
        return self._modules[name]


def attach(find: Callable[[Layer, str], nn.Module], taps: Sequence[Tap], feed: Feed) -> ExitStack:
    """Hook the taps' modules and no others. Closing the result removes the hooks."""
    attentions: dict[nn.Module, list[Tap]] = {}
    with ExitStack() as hooks:
        for tap in taps:
            module = find(tap.layer, tap.address.module)
            if tap.address.point == "input":
                hooks.enter_context(module.register_forward_pre_hook(partial(on_input, feed, tap)))
            elif tap.address.point == "output":
                hooks.enter_context(module.register_forward_hook(partial(_on_output, feed, tap)))
            else:
                attentions.setdefault(module, []).append(tap)
        for module, members in attentions.items():
            watch = _LogitsWatch(members, feed)
            hooks.enter_context(module.register_forward_pre_hook(watch.start))
            hooks.enter_context(module.register_forward_hook(watch.stop, always_call=True))
        return hooks.pop_all()


def on_input(feed: Feed, tap: Tap, module: nn.Module, args: tuple[Tensor, ...]) -> None:
    feed(tap, args[0])


def _on_output(feed: Feed, tap: Tap, module: nn.Module, args: Any, output: Tensor) -> None:
    feed(tap, as_matrix(output, -1, tap.address.span) if tap.address.span else output)


class _LogitsWatch(TorchFunctionMode):
    """Sees q and k after RoPE, where no module does: at the product that makes the logits."""

    def __init__(self, taps: Sequence[Tap], feed: Feed) -> None:
        super().__init__()
        self._taps, self._feed, self._waiting = taps, feed, False

    def start(self, *_: Any) -> None:
        self._waiting = True
        self.__enter__()  # type: ignore[no-untyped-call]

    def stop(self, *_: Any) -> None:
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        fused = name == "scaled_dot_product_attention"
        if self._waiting and (fused or (name in ("matmul", "__matmul__") and args[1].dim() == 4)):
            self._waiting = False
            for tap in self._taps:
                x_BHTD = args[0] if tap.address.point == "q" else args[1] if fused else args[1].mT
                repeats = x_BHTD.shape[1] * x_BHTD.shape[3] // tap.width
                self._feed(tap, x_BHTD[:, :: max(repeats, 1)].transpose(1, 2))
        return func(*args, **(kwargs or {}))
