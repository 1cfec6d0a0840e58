"""Finds the matrices outside a model's stacks: its head, embedding, towers and prediction layers.

Only `quant.per_module` reaches them. Calibration has no taps there, and no scale is folded in.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ray_smooth.plan.blocks import Architecture
from ray_smooth.plan.configs import language_config
from ray_smooth.plan.layout import Layout, blocks_of, wire
from ray_smooth.plan.names import layer_of, root_of, stacks_of, unwrapped
from ray_smooth.plan.residual import Predictors, Residual
from ray_smooth.plan.servers import has_plain_tower_mlps
from ray_smooth.plan.site import Layer, Outer, Projection
from ray_smooth.plan.spellings import fused_parts
from ray_smooth.plan.stacked import Shapes

_IN_A_BLOCK = re.compile(r"(.*\.(blocks|layers)\.(\d+))\.(.+)\.weight")


def with_outer(layout: Layout, architecture: Architecture, config: Any, shapes: Shapes) -> Layout:
    """The layout with its `outer` projections. An encoder-decoder has none."""
    if len(architecture.stacks) > 1:
        return layout
    residual = Residual() if isinstance(architecture.residual, str) else architecture.residual
    outer, language = list(_ends(layout, residual, shapes)), language_config(config)
    if declared := residual.predictors:
        outer += _predictors(layout, architecture, declared, language, shapes)
    if language is not config:
        towers = tower_projections(layout, {p.tensor for p in outer}, shapes)
        outer += (p for p in towers if not (has_plain_tower_mlps(config) and ".mlp." in p.module))
    experts = {p.layer.experts for p in outer if p.layer.experts}
    return replace(
        layout,
        outer=tuple(outer),
        stacked=layout.stacked.union(*(one.stacked for one in experts)),
        modules=layout.modules.union(*(p.modules for p in outer)),
    )


def predictor_layers(layout: Layout, declared: Predictors, shapes: Shapes) -> list[str]:
    """Their names. They follow the model's own layers, unless they have an owner."""
    stacks = {f"{declared.owner}.layers"} if declared.owner else stacks_of(layout.layers)
    found = {layer_of(name, stacks) for name in shapes}
    return sorted(filter(None, found - {layer.name for layer in layout.layers}))


def _ends(layout: Layout, residual: Residual, shapes: Shapes) -> Iterator[Projection]:
    """Where the two are tied, both have the one tensor that is stored."""
    embedding = f"{layout.prefix}{residual.embedding}"
    stored = (name for name in shapes if unwrapped(name) == f"{residual.head}.weight")
    inside = "language_model." if layout.prefix.startswith("language_model.") else ""
    head = next(stored, f"{inside}{residual.head}").removesuffix(".weight")
    ends: dict[str, Outer] = {embedding: "embedding", head: "head"}
    if tensors := [f"{module}.weight" for module in ends if f"{module}.weight" in shapes]:
        for (module, kind), tensor in zip(ends.items(), (tensors[0], tensors[-1]), strict=True):
            layer = Layer(module, "", 0, ())
            yield replace(
                _plain(module, layer, "", module, kind, tensor), aliases=(unwrapped(module),)
            )


def _predictors(
    layout: Layout, architecture: Architecture, declared: Predictors, config: Any, shapes: Shapes
) -> Iterator[Projection]:
    """Each is built as the model's last layer is."""
    (stack,), last = architecture.stacks, len(layout.layers) - 1
    for name in predictor_layers(layout, declared, shapes):
        wiring = wire(stack, last, name, blocks_of(stack, config, last, name), shapes, None)
        path, _, index = name.rpartition(".")
        layer = replace(wiring.layer, stack=path.removeprefix(layout.prefix), index=int(index))
        yield from (replace(p, layer=layer, outer="predictor") for p in wiring.projections.values())


def tower_projections(layout: Layout, taken: set[str], shapes: Shapes) -> Iterator[Projection]:
    """The linear layers of their blocks. vLLM builds most others without a scheme."""
    for name, shape in shapes.items():
        found = _IN_A_BLOCK.fullmatch(name)
        is_language = name.startswith(layout.prefix) or name in taken or root_of(name) == "mtp"
        if found and len(shape) == 2 and not is_language:
            block, stack, index, address = found.groups()
            module, layer = f"{block}.{address}", Layer(block, stack, int(index), ())
            yield _plain(module, layer, address, fused_parts(module)[0], "tower", name)


def _plain(
    module: str, layer: Layer, address: str, fused: str, kind: Outer, tensor: str
) -> Projection:
    return Projection(
        module, tensor, None, False, layer, address, f"{module}.input", fused, outer=kind
    )
