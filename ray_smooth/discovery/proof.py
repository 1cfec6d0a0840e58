"""Proves each candidate fold on the specimen, as the gate will, and drops those that fail."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.discovery.candidates import Description
from ray_smooth.discovery.specimen import Specimen
from ray_smooth.gate import layer as gate
from ray_smooth.gate.probe import run_layer
from ray_smooth.plan.blocks import NoNorm, Stack
from ray_smooth.plan.layout import wire
from ray_smooth.plan.mixtures import MoE
from ray_smooth.plan.readers import Readers
from ray_smooth.plan.site import Site
from ray_smooth.plan.stacked import unstack


def proved(found: Description, specimen: Specimen, stack: Stack) -> Description:
    """The same blocks, with a reason in place of each fold that changes what the layer computes."""
    shapes = {name: tuple(tensor.shape) for name, tensor in specimen.tensors.items()}
    stack = replace(stack, renames=found.renames)
    wiring = wire(stack, specimen.layer.index, specimen.layer.name, found.blocks, shapes, None)
    layer, sites = wiring.layer, [site for site in wiring.sites if isinstance(site, Site)]
    stacked = layer.experts.stacked if layer.experts else ()
    tensors = unstack(specimen.tensors, stacked, Tensor.unbind)

    def run(some: Sequence[Site]) -> gate.Outputs:
        folds = gate.at_random(Folds(some, {s.name: torch.ones(s.width) for s in some}))
        model = specimen.build({name: folds.apply(name, x) for name, x in tensors.items()})
        return run_layer(model, layer, 0)

    before = run([])

    def failure(some: Sequence[Site]) -> str | None:
        if failed := gate.failures(gate.errors(before, run(some))) if some else None:
            return f"under large scales, the fold changes the result at {next(iter(failed))}"
        return None

    if not failure(sites):
        return found

    def own(module: str | None, applier: str) -> list[Site]:
        name = f"{layer.name}.{module}".removesuffix(".")
        return [site for site in sites if site.name == f"{name}:{applier}"]

    def checked(block: Readers | MoE) -> Readers | MoE:
        if isinstance(block, Readers):
            reason = failure(own(block.module, block.applier))
            return replace(block, source=NoNorm(reason), ties=None, power=1.0) if reason else block
        if reason := failure(own(block.module or "experts", "ln_to_mlp")):
            block = replace(block, norm=NoNorm(reason))
        return replace(block, no_down=failure([s for s in sites if s.expert is not None]))

    return replace(found, blocks=tuple(map(checked, found.blocks)))
