"""Checks that a model's class fits its tensors, from their names and shapes alone."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ray_smooth.errors import SmoothError
from ray_smooth.modeling.one_layer import build_ends, build_layer
from ray_smooth.plan.configs import language_config, layer_kind, one_layer
from ray_smooth.plan.experts import expert_of, renumbered
from ray_smooth.plan.names import layer_of, stacks_of
from ray_smooth.plan.site import Layer
from ray_smooth.plan.stacked import Shapes
from ray_smooth.utils.grouping import lists_by_key

_DTYPE = torch.bfloat16


def check_fit(config: Any, layers: Sequence[Layer], shapes: Shapes, head: bool) -> None:
    """Raise if the class misses a tensor, expects another shape, or ignores a layer's weight."""
    stacks, language = stacks_of(layers), language_config(config)
    names = lists_by_key((layer_of(name, stacks), name) for name in shapes)
    seen = set()
    try:
        build_ends(config, _hollow(names.get(None, ()), shapes), _DTYPE, head)
        for layer in layers:
            own = names[layer.name]
            form = frozenset((layer.as_first(name), shapes[name]) for name in own)
            if (kind := (layer_kind(language, layer.index), form)) not in seen:
                seen.add(kind)
                _check_layer(language, layer, own, shapes)
    except (SmoothError, MemoryError):
        raise
    except Exception as error:  # each model's constructor fails in its own way
        raise SmoothError(
            f"transformers cannot build the model of this config: {error!r}"
        ) from error


def _check_layer(config: Any, layer: Layer, names: Sequence[str], shapes: Shapes) -> None:
    if not layer.experts:
        build_layer(one_layer(config, layer.index), layer, _hollow(names, shapes), _DTYPE)
        return
    # Stacking experts takes real memory, so two stand for all. The gate sees the rest.
    kept = range(min(layer.experts.count, 2))
    some = [name for name in names if expert_of(name, layer.experts) in (None, *kept)]
    tensors = renumbered(_hollow(some, shapes), layer.experts, kept)
    build_layer(one_layer(config, layer.index, len(kept)), layer, tensors, _DTYPE)


def _hollow(names: Iterable[str], shapes: Shapes) -> dict[str, Tensor]:
    """Tensors of the right shapes that take no memory."""
    return {name: torch.zeros((), dtype=_DTYPE).expand(shapes[name]) for name in names}
