"""How a checkpoint stores a layer's routed experts, and how to take a few of them at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

from ray_smooth.errors import SmoothError
from ray_smooth.plan.parts import ExpertLinear
from ray_smooth.plan.site import Experts, Projection, Span
from ray_smooth.plan.stacked import Shapes, part_name, whole_name
from ray_smooth.plan.tensors import DISAGREES, LayerTensors

GROUP_ELEMENTS = 1 << 27  # the gate takes a layer's experts in groups of about this size
WHOLE_ELEMENTS = 1 << 31  # above this, so do the evaluation and the whole-model check
ROOMY_GROUPS = 8  # a GPU with much memory takes so many groups as one

_STACKED_IN_TRANSFORMERS = [(f"experts.{up}_proj", "experts.down_proj") for up in ("gate_up", "up")]
_BY_EXPERT = ("expert_bias", "e_score_correction_bias", "per_expert_scale", "router_bias")


@dataclass(frozen=True, kw_only=True)
class ExpertStorage:
    """A layer's experts as a checkpoint holds them: one by one, or stacked in 3-D tensors."""

    block: str
    router: str
    count: int
    active: int
    size: int
    names: Sequence[str]  # of an expert's gate if it has one, its up and its down
    interleaved: bool
    weighs_input: bool
    stacked: tuple[str, ...] = ()  # those of every gate and up, as one or two, and of every down
    transposed: bool = False  # the stacked tensors are inputs by outputs
    biases: tuple[str, ...] = ()  # of the stacked tensors

    @property
    def module(self) -> str:
        return self._in_block("experts")

    def found_in(self, tensors: LayerTensors, stacked: Sequence[str] | None) -> Self:
        """This storage, in the form that the checkpoint has. `stacked` is the family's own."""
        router = tensors.name(self.router)
        if not isinstance(self.active, int) or self.active < 1:
            raise SmoothError(f"config.json gives each token {self.active!r} experts of {router}.")
        if (routed := tensors.shape(f"{router}.weight")[0]) != self.count:
            raise SmoothError(f"{router} routes to {routed} experts, not {self.count}. {DISAGREES}")
        for form in filter(None, (*_STACKED_IN_TRANSFORMERS, stacked)):
            names = tuple(tensors.name(self._in_block(name)) for name in form)
            if names[0] in tensors:
                return self._as_stacked(tensors, names)
        for expert in range(self.count):
            down = tensors.name(self.linears(expert)[-1].module)
            if (inputs := tensors.shape(f"{down}.weight")[-1]) != self.size:
                raise SmoothError(f"{down} has {inputs} inputs, not {self.size}. {DISAGREES}")
        return self

    def linears(self, expert: int) -> list[ExpertLinear]:
        """One expert's gate if it has one, its up and its down."""
        *firsts, down = (
            ExpertLinear(
                f"{self.module}.{expert}.{name}",
                transposed=self.transposed,
                expert=expert,
                share=self.active / self.count,
            )
            for name in self.names
        )
        if self.stacked:
            *parts, down_part = (part_name(tensor, expert) for tensor in self.stacked)
            if len(parts) == 1:
                firsts = [
                    replace(x, part=parts[0], rows=self._rows(n)) for n, x in enumerate(firsts)
                ]
            else:
                firsts = [replace(x, part=part) for x, part in zip(firsts, parts, strict=True)]
            down = replace(down, part=down_part)
        return [*firsts, down]

    def _in_block(self, name: str) -> str:
        return f"{self.block}.{name}".removeprefix(".")

    def _rows(self, place: int) -> Span:
        if self.interleaved:
            return Span(place, 1, blocks=self.size, stride=2)
        return Span(place * self.size, self.size)

    def _as_stacked(self, tensors: LayerTensors, names: tuple[str, ...]) -> Self:
        found, firsts = [tensors.shape(name) for name in names], len(names) - 1
        outputs = len(self.names[1:]) * self.size // firsts
        hidden = found[0][-1]
        plain = [*[(self.count, outputs, hidden)] * firsts, (self.count, hidden, self.size)]
        hidden = found[-1][-1]
        transposed = [*[(self.count, hidden, outputs)] * firsts, (self.count, self.size, hidden)]
        for tensor, shape, expected in zip(names, found, plain, strict=True):
            if shape != expected and found != transposed:
                raise SmoothError(f"{tensor} has the shape {shape}, not {expected}. {DISAGREES}")
        biases = tuple(f"{name}_bias" for name in names if f"{name}_bias" in tensors)
        return replace(self, stacked=names, transposed=found != plain, biases=biases)


def expert_of(name: str, experts: Experts | None) -> int | None:
    """The routed expert that owns a tensor, if any does."""
    if experts and name.startswith(f"{experts.name}."):
        number = name.removeprefix(f"{experts.name}.").partition(".")[0]
        if number.isdigit():
            return int(number)
    return whole_name(name)[1]


def is_routing(name: str, experts: Experts) -> bool:
    """Whether a tensor belongs to the router, and has one row for each expert."""
    router = experts.router_tensor.removesuffix("weight")
    return name in (f"{router}weight", f"{router}bias") or name.endswith(_BY_EXPERT)


def expert_axis(shape: Sequence[int]) -> int:
    """The axis that counts the experts. ERNIE keeps its routing biases in a single row."""
    return int(len(shape) == 2 and shape[0] == 1)


def is_held_whole(routed: int) -> bool:
    """Whether a streamed model loads all of a layer's experts at once, given their elements."""
    return routed <= WHOLE_ELEMENTS


def group_elements(roomy: bool) -> int:
    return GROUP_ELEMENTS * (ROOMY_GROUPS if roomy else 1)


def in_groups(
    names: Sequence[str], experts: Experts, shapes: Shapes, roomy: bool
) -> Iterator[tuple[list[str], range]]:
    """Cut a layer's experts into groups. Each comes with its tensors and all the shared ones."""
    owners = {name: expert_of(name, experts) for name in names}
    routed = sum(math.prod(shapes[name]) for name, owner in owners.items() if owner is not None)
    groups = max(min(routed // group_elements(roomy), experts.count // 2), 1)
    for start, stop in pairwise(experts.count * group // groups for group in range(groups + 1)):
        yield [n for n, e in owners.items() if e is None or start <= e < stop], range(start, stop)


def renumbered(tensors: Mapping[str, Any], experts: Experts, kept: range) -> dict[str, Any]:
    """The tensors of a layer that has only the `kept` experts, counted from 0."""
    found = {}
    for name, tensor in tensors.items():
        if is_routing(name, experts):
            found[name] = tensor.narrow(expert_axis(tensor.shape), kept.start, len(kept))
        elif (expert := expert_of(name, experts)) is not None:
            old, new = (f"{experts.name}.{number}." for number in (expert, expert - kept.start))
            found[name.replace(old, new)] = tensor
        else:
            found[name] = tensor
    return found


def must_stay_quantized(projection: Projection) -> bool:
    """vLLM loads Llama 4 only if all its routed experts are quantized, or none."""
    experts = projection.layer.experts
    return bool(experts and experts.weighs_input and projection.expert is not None)
