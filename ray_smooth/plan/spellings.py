"""What other programs call a model's modules: the loaders of an export, and AngelSlim."""

import re
from collections.abc import Collection, Iterable, Iterator

from ray_smooth.plan.layout import Layout
from ray_smooth.plan.names import layer_of, root_of, stacks_of, unwrapped
from ray_smooth.plan.site import Projection, Tap
from ray_smooth.plan.stacked import Shapes

_LATENTS = ("q_a_proj", "kv_a_proj_with_mqa")
_FUSED = {  # what the servers call the matrices that they run as one
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": _LATENTS,
    "fused_qkv_a_proj_with_mqa": _LATENTS,
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_SGLANG_PREDICTOR = "model.decoder"  # for one that follows the model's own layers
_ENDS = {"head": "re:.*lm_head$", "embedding": "Embedding"}  # vLLM may give that one no name


def fused_parts(module: str) -> list[str]:
    """The modules that the servers run as one with this one, judged by its name alone."""
    parent, dot, leaf = module.rpartition(".")
    parts = next((parts for parts in _FUSED.values() if leaf in parts), [leaf])
    return [f"{parent}{dot}{part}" for part in parts]


def has_bare_scales(projection: Projection) -> bool:
    """Whether a scale for the whole module must have no axis. SGLang would join two that have."""
    return projection.fused.endswith(f".{_LATENTS[0]}")


def biased_expert_name(projection: Projection, key: str) -> str:
    """What vLLM calls a tensor of one of gpt-oss's experts. Its gate and up are one matrix."""
    expert, _, part = projection.module.rpartition(".")
    return f"{expert}.{'w2' if part == 'down_proj' else 'w13'}_{key}"


class ConfigNames:
    """Names for an export's config, as the checkpoint and each loader spell them.

    Loaders rename prefixes, so most are patterns that leave the prefix open.
    """

    def __init__(self, layout: Layout, quantized: Iterable[Projection]) -> None:
        self._layout, self._stacks = layout, stacks_of(layout.layers)
        self._outer = [p for p in quantized if p.outer]
        # A tower's layers may have the numbers and the inner names of the model's own.
        apart = (p for p in self._outer if not p.is_end and not self._follows(p))
        roots = dict.fromkeys(re.escape(root_of(p.module)) for p in apart)
        self._in_model = rf"(?!(.*\.)?({'|'.join(roots)})\.)" if roots else ""

    def targets(self, projections: Iterable[Projection]) -> list[str]:
        found = [
            [_ENDS[p.outer]] if p.outer in _ENDS else [f"re:{one}" for one in self._of(p)]
            for p in projections
        ]
        return list(dict.fromkeys(pattern for some in found for pattern in some))

    def ignored(self, shapes: Shapes, ignored: Collection[Projection]) -> list[str]:
        """Every matrix that stays as it is."""
        layout = self._layout
        layers = {layer.name: layer for layer in layout.layers}
        renamed = {projection.tensor: projection.loaded_as for projection in ignored}
        quantized = {p.tensor for p in (*layout.projections, *self._outer)} - renamed.keys()
        routed = {p.tensor for p in ignored if p.expert is not None}
        exact = [] if any(p.outer == "head" for p in self._outer) else ["lm_head"]
        inside, outside = [], [*exact]
        for name, shape in shapes.items():
            is_matrix = len(shape) == 2 and (name.endswith(".weight") or name in routed)
            if name in quantized or not is_matrix:
                continue
            module = name.removesuffix(".weight")
            if not (above := layer_of(module, self._stacks)):
                own = unwrapped(module.removeprefix(layout.prefix))
                # Loaders also rename the inside of a tower.
                tower = not any(layer.stack.startswith(root_of(own)) for layer in layout.layers)
                outside.append(root_of(own) if tower else own)
            elif not (layer := layers.get(above)):  # calibration never runs it
                outside += [above.removeprefix(layout.prefix), _SGLANG_PREDICTOR]
            else:
                inner = module.removeprefix(f"{above}.")
                names = [inner, layout.renames.get(inner, inner), *renamed.get(name, ())]
                if layer.experts and name in routed:
                    names = [layer.experts.name.removeprefix(f"{above}."), layer.experts.module]
                else:
                    exact.append(module)
                if layer.experts and name == layer.experts.router_tensor:
                    block = layer.experts.name.removeprefix(f"{above}.").rpartition(".")[0]
                    names += [layer.experts.router, f"{block}.gate".removeprefix(".")]
                inside += [f"{layer.stack}.{layer.index}.{own}" for own in names]
        if any("decoder." in stack for stack in self._stacks):  # it would cover those too
            outside = [name for name in outside if name != _SGLANG_PREDICTOR]
        chosen = dict.fromkeys(one for p in self._outer if not p.is_end for one in self._of(p))
        # SGLang also asks after names below a fused matrix's parts.
        either = "|".join(one.removesuffix("$") for one in chosen)
        but = rf"(?!({either})(\.|$))" if chosen else ""
        patterns = [f"re:{but}{_open_ended(name)}" for name in outside]
        patterns += [f"re:{self._in_model}{_open_ended(name)}" for name in inside]
        return list(dict.fromkeys([*exact, *patterns]))

    def _follows(self, projection: Projection) -> bool:
        """Whether its layer is numbered among the model's own."""
        return layer_of(projection.module, self._stacks) is not None

    def _of(self, projection: Projection) -> Iterator[str]:
        layer = projection.layer
        names, rest = [projection.module, *projection.loaded_as], ""
        if layer.experts and projection.expert is not None:
            names, rest = [layer.experts.name, layer.experts.module], r"\.\d+\.\w+"
        else:  # SGLang tries the target "Linear" before the parts of a fused matrix
            parent, dot, leaf = projection.module.rpartition(".")
            names += [f"{parent}{dot}{name}" for name, parts in _FUSED.items() if leaf in parts]
        above, start = [f"{layer.stack}.{layer.index}"], self._in_model
        if projection.outer == "tower":
            start = rf"(.*\.)?{re.escape(root_of(layer.name))}\."
        elif projection.outer and self._follows(projection):
            above.append(_SGLANG_PREDICTOR)
        elif projection.outer:
            start = ""
        for name in dict.fromkeys(name.removeprefix(f"{layer.name}.") for name in names):
            yield from (start + _open_ended(f"{own}.{name}", rest) for own in above)


def _open_ended(name: str, rest: str = r"(\..*)?") -> str:
    return rf"(.*\.)?{re.escape(name)}{rest}$"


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
