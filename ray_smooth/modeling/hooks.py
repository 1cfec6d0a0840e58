"""Attaches taps to a torch model that is laid out as transformers does it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ray_smooth.checkpoint.channels import as_matrix
from ray_smooth.errors import SmoothError
from ray_smooth.modeling.experts import given_routing, run_experts
from ray_smooth.plan.configs import KEPT_KEYS
from ray_smooth.plan.names import find_prefix
from ray_smooth.plan.site import Layer, Tap
from ray_smooth.stats.experts import RoutedRows
from ray_smooth.utils.patching import replaced

Find = Callable[[Layer, str], nn.Module]
Feed = Callable[[Tap, Tensor], None]
FeedExperts = Callable[[Layer, RoutedRows], None]


class StopForward(Exception):
    """Ends a forward pass early."""


class Modules:
    """Finds a layer's modules in a built model, whose prefix may differ from the checkpoint's."""

    def __init__(self, model: nn.Module, stack: str, base: str) -> None:
        self._modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self._prefix = find_prefix(self._modules, stack, base)

    def has(self, layer: Layer, relative: str) -> bool:
        return self._name(layer, relative) in self._modules

    def owner(self, layer: Layer) -> nn.Module:
        """The module that runs this layer's stack."""
        return self._modules[f"{self._prefix}{layer.stack}".rpartition(".")[0]]

    def _name(self, layer: Layer, relative: str) -> str:
        return f"{self._prefix}{layer.stack}.{layer.index}.{relative}".removesuffix(".")

    def get(self, layer: Layer, relative: str) -> nn.Module:
        name = self._name(layer, relative)
        if name not in self._modules:
            raise SmoothError(
                f"The engine's model has no module {name}, which the architecture names."
            )
        return self._modules[name]


def attach(find: Find, taps: Sequence[Tap], feed: Feed, feed_experts: FeedExperts) -> ExitStack:
    """Hook the taps' modules and no others. Closing the result removes the hooks."""
    attentions: dict[nn.Module, list[Tap]] = {}
    with ExitStack() as hooks:
        for tap in hooked_taps(taps):
            module = find(tap.layer, tap.address.module)
            if tap.address.point == "input":
                hooks.enter_context(module.register_forward_pre_hook(partial(on_input, feed, tap)))
            elif tap.address.point == "output":
                hooks.enter_context(module.register_forward_hook(partial(on_output, feed, tap)))
            elif tap.address.point == "experts":
                hooks.enter_context(usual_experts(find, tap.layer))
                forward = partial(run_experts, module, partial(feed_experts, tap.layer))
                hooks.enter_context(replaced(module, "forward", forward))
            else:
                attentions.setdefault(module, []).append(tap)
        for module, members in attentions.items():
            hooks.enter_context(at_logits(module, partial(_on_logits, feed, members)))
        return hooks.pop_all()


def usual_experts(find: Find, layer: Layer) -> AbstractContextManager[None]:
    """Within this, a layer's experts take the tokens, their chosen experts and their weights."""
    if not (layer.experts and layer.experts.weighs_input):
        return nullcontext()
    return given_routing(find(layer, layer.experts.module.rpartition(".")[0]))


def keep_all_keys(model: nn.Module, tokens: int) -> None:
    """Make any sparse attention dense, for sequences of up to this length."""
    for module in model.modules():
        if hasattr(module, KEPT_KEYS):
            setattr(module, KEPT_KEYS, max(getattr(module, KEPT_KEYS), tokens))


def hooked_taps(taps: Sequence[Tap]) -> list[Tap]:
    """The taps that need a hook of their own. All the experts of a layer share one."""
    return list({tap.name if tap.expert is None else tap.layer.name: tap for tap in taps}.values())


def on_input(feed: Feed, tap: Tap, module: nn.Module, args: tuple[Tensor, ...]) -> None:
    feed(tap, args[0])


def on_output(feed: Feed, tap: Tap, module: nn.Module, args: Any, output: Tensor) -> None:
    feed(tap, as_matrix(output, -1, tap.address.span) if tap.address.span else output)


def _on_logits(feed: Feed, taps: Sequence[Tap], q_BHTD: Tensor, k_BHTD: Tensor) -> Tensor:
    for tap in taps:
        x_BHTD = q_BHTD if tap.address.point == "q" else k_BHTD
        repeats = x_BHTD.shape[1] * x_BHTD.shape[3] // tap.width
        feed(tap, x_BHTD[:, :: max(repeats, 1)].transpose(1, 2))
    return k_BHTD


@contextmanager
def at_logits(attention: nn.Module, look: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
    """Show `look` the q and k after RoPE, which no module sees. It returns the k to go on with."""
    watch = _LogitsWatch(look)
    with (
        attention.register_forward_pre_hook(watch.start),
        attention.register_forward_hook(watch.stop, always_call=True),
    ):
        yield


class _LogitsWatch(TorchFunctionMode):
    def __init__(self, look: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._look, self._waiting = look, False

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
            q, k, *rest = args
            args = q, self._look(q, k) if fused else self._look(q, k.mT).mT, *rest
        return func(*args, **(kwargs or {}))
