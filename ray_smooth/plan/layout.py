"""Everything that an architecture offers in one model, before the user's rules choose from it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.plan.blocks import Architecture, Block, Stack
from ray_smooth.plan.mixtures import MoE
from ray_smooth.plan.names import find_prefix, module_names
from ray_smooth.plan.parts import Fold
from ray_smooth.plan.site import Layer, Projection, Site, Skipped, Slice, Tap
from ray_smooth.plan.stacked import Shapes
from ray_smooth.plan.tensors import LayerTensors
from ray_smooth.plan.wiring import Wiring


@dataclass(frozen=True)
class Layout:
    layers: tuple[Layer, ...]  # in the order in which they run
    taps: tuple[Tap, ...]
    sites: tuple[Site | Skipped, ...]
    projections: tuple[Projection, ...]
    gate_up_rows: Mapping[Layer, list[tuple[Slice, ...]]]  # of each routed expert
    stacked: frozenset[str]  # the tensors that hold all of a layer's experts
    modules: frozenset[str]
    renames: Mapping[str, str]  # transformers' names for modules within a layer, if it has others
    prefix: str  # in front of each stack, in this model's names
    base: str  # the prefix that transformers gives the base model
    derives_vllm: bool = False  # the taps' addresses in vLLM are guesses, which need a check
    outer: tuple[Projection, ...] = ()  # empty unless the settings name something outside


def lay_out(architecture: Architecture, config: Any, shapes: Shapes) -> Layout:
    """Wire every layer that the config counts. Further layers in `shapes` are left alone."""
    prefix = find_prefix(shapes, architecture.stacks[0].path, architecture.prefix)
    vllm = {} if isinstance(architecture.vllm, str) else architecture.vllm
    wirings = []
    for stack in architecture.stacks:
        if not hasattr(config, stack.depth):
            raise SmoothError(f"The config has no {stack.depth} to count {stack.path} with.")
        for index in range(getattr(config, stack.depth)):
            name = f"{prefix}{stack.path}.{index}"
            blocks = blocks_of(stack, config, index, name)
            wirings.append(wire(stack, index, name, blocks, shapes, vllm))
    sites = tuple(site for wiring in wirings for site in wiring.sites)
    for name, count in Counter(site.name for site in sites).items():
        if count > 1:
            raise SmoothError(f"The architecture declares {name} twice. Rename one applier.")
    projections = tuple(p for wiring in wirings for p in wiring.projections.values())
    return Layout(
        layers=tuple(wiring.layer for wiring in wirings),
        taps=tuple(tap for wiring in wirings for tap in wiring.taps.values()),
        sites=sites,
        projections=projections,
        gate_up_rows={w.layer: w.gate_up_rows() for w in wirings if w.layer.experts},
        stacked=frozenset(n for w in wirings if w.layer.experts for n in w.layer.experts.stacked),
        modules=module_names(shapes) | {n for p in projections for n in (p.module, *p.aliases)},
        renames={old: new for s in architecture.stacks for old, new in s.renames.items()},
        prefix=prefix,
        base=f"{architecture.prefix}.",
        derives_vllm=isinstance(architecture.vllm, str),
    )


def wire(
    stack: Stack,
    index: int,
    name: str,
    blocks: Sequence[Block],
    shapes: Shapes,
    vllm: Mapping[str, str] | None,
) -> Wiring:
    tensors = _tensors(name, shapes, blocks, stack.renames)
    parts = [part for block in blocks for part in block.expand(tensors, blocks)]
    return Wiring(tensors, stack, index, parts, vllm)


def blocks_of(stack: Stack, config: Any, index: int, name: str) -> list[Block]:
    try:
        blocks = list(stack.blocks(config, index))
    except SmoothError:
        raise
    except Exception as error:  # the function may be the user's
        raise SmoothError(f"The architecture cannot describe {name}: {error!r}") from error
    compared = any(not isinstance(block, Fold) or block.outputs for block in blocks)
    if not compared or not all(isinstance(block, Block) for block in blocks):
        raise SmoothError(
            f"{name} needs an Attention or an MLP, for the gate to compare, beside any Folds."
        )
    return sorted(blocks, key=lambda block: isinstance(block, Fold))  # they use the others' taps


def _tensors(
    layer: str, shapes: Shapes, blocks: Sequence[Block], renames: Mapping[str, str]
) -> LayerTensors:
    for block in blocks:
        if isinstance(block, MoE):
            renamed = f"{layer}.{block.router}.weight" not in shapes
            return LayerTensors(layer, shapes, {**renames, **block.renames}, renamed)
    return LayerTensors(layer, shapes, renames, renamed=False)
