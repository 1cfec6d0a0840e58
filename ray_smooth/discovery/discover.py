"""From a config and the shapes of its tensors to an architecture."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ray_smooth.discovery.candidates import Description, describe, innermost_first
from ray_smooth.discovery.file import Kinds, source_code
from ray_smooth.discovery.proof import proved
from ray_smooth.discovery.specimen import Specimen
from ray_smooth.discovery.stacks import empty_model, find_stacks
from ray_smooth.errors import SmoothError
from ray_smooth.plan.blocks import Architecture, Stack
from ray_smooth.plan.configs import active_experts, expert_count, language_config, layer_kind
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.mixtures import MoE
from ray_smooth.plan.names import find_prefix, layer_of, stacks_of
from ray_smooth.plan.site import Layer
from ray_smooth.plan.stacked import Shapes
from ray_smooth.utils.grouping import lists_by_key

log = logging.getLogger(__name__)

_UNSEEN_SHARE = 0.1  # of the layers' weights, above which a warning names them


@dataclass(frozen=True)
class Discovered:
    architecture: Architecture
    source_code: str  # of an architecture file that gives the same


def discover(config: Any, shapes: Shapes) -> Discovered:
    log.info("Discovering the folds of %r.", config.model_type)
    try:
        return _discover(language_config(config), shapes)
    except MemoryError:
        raise
    except Exception as error:  # each model's code fails in its own way
        cause = str(error) if isinstance(error, SmoothError) else f"One layer raised {error!r}."
        raise SmoothError(
            f"Cannot discover the folds of {config.model_type!r}. {cause} "
            "An architecture file in smooth.architecture may still describe it."
        ) from error


def unseen_weights(layout: Layout, shapes: Shapes) -> list[str]:
    """A warning if many of the layers' weights are in no linear layer that was found."""
    stacks, seen = stacks_of(layout.layers), {p.tensor for p in layout.projections}
    layers = {layer.name for layer in layout.layers}
    sizes = {n: math.prod(shape) for n, shape in shapes.items() if layer_of(n, stacks) in layers}
    unseen = {name: size for name, size in sizes.items() if name not in seen}
    if (share := sum(unseen.values()) / sum(sizes.values())) < _UNSEEN_SHARE:
        return []
    return [
        f"{share:.0%} of the layers' weights, such as {max(unseen, key=unseen.__getitem__)}, are "
        "in no linear layer that calibration can observe. An export leaves them unquantized."
    ]


def _discover(config: Any, shapes: Shapes) -> Discovered:
    model = empty_model(config)
    stacks = find_stacks(model.base_model, config)
    base = _base_name(shapes, stacks[0].path, model.base_model_prefix)
    prefix = find_prefix(shapes, stacks[0].path, base)
    described, kinds = [], {}
    for stack in stacks:
        layers = _describe_layers(config, stack, prefix, shapes)
        renames = innermost_first({old: new for one in layers for old, new in one.renames.items()})
        described.append(replace(stack, blocks=partial(_blocks, layers), renames=renames))
        kinds[stack.path] = _kinds(layers)
    architecture = Architecture(
        model_types=[config.model_type],
        stacks=described,
        prefix=base,
        vllm="derive" if len(stacks) == 1 else None,
    )
    return Discovered(architecture, source_code(architecture, kinds))


def _base_name(shapes: Shapes, path: str, usual: str) -> str:
    """transformers' name for the base model, unless the checkpoint has another."""
    try:
        find_prefix(shapes, path, usual)
    except SmoothError:
        starts = (name.partition(f".{path}.0.") for name in shapes)
        return next((start for start, found, _ in starts if found), usual)
    return usual


def _describe_layers(config: Any, stack: Stack, prefix: str, shapes: Shapes) -> list[Description]:
    """One layer of each kind stands for all that are built alike."""
    tensors: dict[str | None, dict[str, tuple[int, ...]]] = {}
    for name, shape in shapes.items():
        tensors.setdefault(layer_of(name, {prefix + stack.path}), {})[name] = shape
    known: dict[object, Description] = {}
    layers = []
    for index in range(getattr(config, stack.depth)):
        layer = Layer(f"{prefix}{stack.path}.{index}", stack.path, index, (), None, stack.stream)
        if not (own := tensors.get(layer.name)):
            raise SmoothError(f"The checkpoint has no tensor of {layer.name}.")
        form = frozenset((layer.as_first(name), shape) for name, shape in own.items())
        if (kind := (layer_kind(config, index), form)) not in known:
            known[kind] = _describe_layer(config, stack, layer, own)
        layers.append(known[kind])
    return layers


def _describe_layer(config: Any, stack: Stack, layer: Layer, shapes: Shapes) -> Description:
    specimen = Specimen(config, layer, shapes)
    found = describe(specimen)
    if not found.blocks:
        raise SmoothError(f"{layer.name} has no linear layer that every token passes once.")
    found = proved(found, specimen, stack)
    counts: Mapping[str, Any] = {"count": expert_count(config), "active": active_experts(config)}
    blocks = (replace(b, **counts) if isinstance(b, MoE) else b for b in found.blocks)
    return replace(found, blocks=tuple(blocks))


def _blocks(layers: Sequence[Description], config: Any, index: int) -> Sequence[Any]:
    return layers[index].blocks


def _kinds(layers: Sequence[Description]) -> Kinds:
    indices = lists_by_key((repr(layer.blocks), index) for index, layer in enumerate(layers))
    return [(some, layers[some[0]].blocks) for some in indices.values()]
