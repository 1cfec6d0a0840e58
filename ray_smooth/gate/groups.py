"""Runs one layer on the gate's probe, with a few of its experts at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ray_smooth.checkpoint.weights import Weights
from ray_smooth.gate.layer import EXPERTS, RANKING, ROUTER, Outputs
from ray_smooth.gate.probe import Basis, run_layer
from ray_smooth.modeling.loading import load_config
from ray_smooth.modeling.one_layer import build_layer
from ray_smooth.plan.configs import language_config, one_layer
from ray_smooth.plan.experts import is_routing, renumbered
from ray_smooth.plan.site import Layer
from ray_smooth.streaming.model import Values
from ray_smooth.streaming.tensors import LayerTensors
from ray_smooth.utils.patching import replaced
from ray_smooth.utils.pulse import step_done


class GatedLayer:
    """All of a large layer's experts would not fit in memory. What they share runs only once."""

    def __init__(self, layer: Layer, source: Weights, names: Sequence[str]) -> None:
        self._layer, self._tensors = layer, LayerTensors(source, layer, names, grouped=True)
        self._config = language_config(load_config(source.folder, source.trusted))

    def run(self, form: Values, dtype: torch.dtype, basis: Basis | None = None) -> Outputs:
        """Its outputs, with what `form` makes of each tensor."""
        layer, tensors = self._layer, self._tensors
        shared = {name: form(name, stored).to(dtype) for name, stored in tensors.kept.items()}
        if not layer.experts:
            model = build_layer(one_layer(self._config, layer.index), layer, shared, dtype)
            return run_layer(model, layer, 0, basis)
        outputs: dict[str, Tensor] = {}
        earlier: dict[str, list[Any]] = {}
        for kept, names in tensors.groups.items():
            own = {name: form(name, tensors[name]).to(dtype) for name in names}
            own = renumbered(shared | own, layer.experts, kept)
            model = build_layer(one_layer(self._config, layer.index, len(kept)), layer, own, dtype)
            with _only_once(model.get_submodule(layer.first), layer, earlier):
                found = run_layer(model, layer, kept.start, basis)
            outputs |= _of_later_group(found, kept) if outputs else found
            del own, model  # before the next is built
            step_done()
        return outputs


def _of_later_group(outputs: Outputs, kept: range) -> dict[str, Tensor]:
    """Those that come from the group's own experts and its rows of the router."""
    found = {name: y for name, y in outputs.items() if name.startswith(f"{EXPERTS}.")}
    for name, y in outputs.items():
        if name.partition(".")[0] in (ROUTER, RANKING):
            found[f"{name}.{kept.start}"] = y
    return found


@contextmanager
def _only_once(module: nn.Module, layer: Layer, earlier: dict[str, list[Any]]) -> Iterator[None]:
    """A shared module leaves its outputs in `earlier`, or repeats those that are there."""

    def keep(outputs: list[Any], _: nn.Module, args: Any, output: Any) -> None:
        outputs.append(_cloned(output))

    def repeat(outputs: Iterator[Any], *_: Any, **__: Any) -> Any:
        return _cloned(next(outputs))

    with ExitStack() as hooks:
        for name, part in _shared_modules(module, layer):
            if name in earlier:
                hooks.enter_context(replaced(part, "forward", partial(repeat, iter(earlier[name]))))
            else:
                earlier[name] = []
                hooks.enter_context(part.register_forward_hook(partial(keep, earlier[name])))
        yield


def _shared_modules(
    module: nn.Module, layer: Layer, prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """The largest ones that hold nothing of the experts', and no output that the gate watches."""
    experts = layer.experts
    assert experts
    for child, part in module.named_children():
        if (name := prefix + child) in (experts.module, experts.router):
            continue
        watched = experts.module, experts.router, *layer.outputs
        if any(inner.startswith(f"{name}.") for inner in watched):
            yield from _shared_modules(part, layer, f"{name}.")
        elif (own := part.state_dict()) and not any(is_routing(key, experts) for key in own):
            yield name, part


def _cloned(output: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, output)
