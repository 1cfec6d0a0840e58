"""What other programs call a model's modules: the loaders of an export, and AngelSlim."""

import re
from collections.abc import Collection, Iterable

from ray_smooth.plan.layout import Layout
from ray_smooth.plan.names import layer_of, stacks_of, unwrapped
from ray_smooth.plan.site import Projection, Tap
from ray_smooth.plan.stacked import Shapes


def ignore_list(layout: Layout, shapes: Shapes, ignored: Collection[Projection]) -> list[str]:
    """Every matrix that stays as it is, under the names of the checkpoint and of each loader.

    Loaders rename prefixes, so most entries are patterns that leave the prefix open.
    """
    layers = {layer.name: layer for layer in layout.layers}
    stacks = stacks_of(layout.layers)
    renamed = {projection.tensor: projection.loaded_as for projection in ignored}
    quantized = {projection.tensor for projection in layout.projections} - renamed.keys()
    routed = {p.tensor for p in ignored if p.expert is not None}
    exact, open_ended = ["lm_head"], ["lm_head"]
    for name, shape in shapes.items():
        if name in quantized or len(shape) != 2 or not (name.endswith(".weight") or name in routed):
            continue
        module = name.removesuffix(".weight")
        if not (above := layer_of(module, stacks)):
            own = unwrapped(module.removeprefix(layout.prefix))
            # Loaders also rename the inside of a tower.
            tower = not any(
                layer.stack.startswith(own.partition(".")[0]) for layer in layers.values()
            )
            open_ended.append(own.partition(".")[0] if tower else own)
        elif not (layer := layers.get(above)):  # calibration never runs it
            open_ended.append(above.removeprefix(layout.prefix))
        else:
            inner = module.removeprefix(f"{above}.")
            names = [inner, layout.renames.get(inner, inner), *renamed.get(name, ())]
            if layer.experts and name in routed:
                names = [layer.experts.name.removeprefix(f"{layer.name}."), layer.experts.module]
            else:
                exact.append(module)
            if layer.experts and name == layer.experts.router_tensor:
                block = layer.experts.name.removeprefix(f"{layer.name}.").rpartition(".")[0]
                names += [layer.experts.router, f"{block}.gate".removeprefix(".")]
            open_ended += [f"{layer.stack}.{layer.index}.{own}" for own in names]
    return list(dict.fromkeys([*exact, *map(_open_ended, open_ended)]))


def target_list(projections: Iterable[Projection]) -> list[str]:
    """Patterns for these modules, under the names of the checkpoint and of each loader."""
    patterns = []
    for projection in projections:
        layer = projection.layer
        names, rest = (projection.module, *projection.loaded_as), ""
        if layer.experts and projection.expert is not None:
            names, rest = (layer.experts.name, layer.experts.module), r"\.\d+\.\w+"
        for name in names:
            inner = name.removeprefix(f"{layer.name}.")
            patterns.append(_open_ended(f"{layer.stack}.{layer.index}.{inner}", rest))
    return list(dict.fromkeys(patterns))


def _open_ended(name: str, rest: str = r"(\..*)?") -> str:
    return rf"re:(.*\.)?{re.escape(name)}{rest}$"


def angelslim_names(tap: Tap) -> list[str]:
    """The keys under which AngelSlim may store a tap. It names them after vLLM's modules."""
    if tap.layer.experts and tap.expert is not None:
        modules = tap.layer.experts.name, f"{tap.layer.name}.mlp.experts"
        return [f"{module}.{tap.expert}.down_proj" for module in modules]
    if tap.role in ("q", "k", "v"):
        return [f"{tap.readers[0]}.attn.{tap.role}"]
    if tap.group == "attention":
        return [f"{tap.readers[0].rpartition('.')[0]}.attn.attn_out"]
    return [tap.readers[0]] if tap.group == "down" else []
