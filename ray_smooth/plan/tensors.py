"""Finds the tensors behind one layer's declared modules, and checks their shapes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ray_smooth.errors import SmoothError, nearest
from ray_smooth.plan.parts import ExpertLinear, Linear, Norm
from ray_smooth.plan.site import Slice, Span
from ray_smooth.plan.stacked import Shapes, part_name, whole_name

DISAGREES = "The config disagrees with the tensors."


class LayerTensors:
    """Turns one layer's declared modules into slices of its tensors.

    `renamed` says that the model spells its modules as transformers renames them.
    """

    def __init__(
        self, layer: str, shapes: Shapes, renames: Mapping[str, str], renamed: bool
    ) -> None:
        self.layer, self._shapes = layer, shapes
        self._renames, self._renamed = renames, renamed

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._shapes

    def name(self, module: str) -> str:
        spelt = self.in_transformers(module) if self._renamed else module
        return f"{self.layer}.{spelt}".removesuffix(".")

    def in_transformers(self, module: str) -> str:
        for start, new in self._renames.items():
            if f"{module}.".startswith(f"{start}."):
                return new + module.removeprefix(start)
        return module

    def columns(self, linears: Sequence[Linear]) -> tuple[Slice, ...]:
        """The input channels of each linear layer. Parts of a fused one count once."""
        parts: dict[str, Slice] = {}
        for linear in linears:
            part = self._whole(linear, -2 if linear.transposed else -1)
            first = parts.setdefault(part.tensor, part)
            if first.module != part.module:
                parts[part.tensor] = replace(first, aliases=(*first.aliases, part.module))
        return tuple(parts.values())

    def rows(self, linear: Linear) -> Slice:
        whole = self._whole(linear, -1 if linear.transposed else -2)
        if linear.rows and linear.rows.end > whole.span.size:
            raise SmoothError(
                f"{whole.tensor} has {whole.span.size} outputs, but the config implies at least "
                f"{linear.rows.end}. {DISAGREES}"
            )
        return replace(whole, span=linear.rows) if linear.rows else whole

    def outputs(self, source: Linear | Norm) -> tuple[Slice, ...]:
        """The weight and the bias that set a module's output channels."""
        module = self.name(source.module)
        if isinstance(source, Linear):
            weight = self.rows(source)
        else:
            span = Span(0, math.prod(self.shape(f"{module}.weight")))
            weight = Slice(module, f"{module}.weight", None, span, source.offset)
        if f"{module}.bias" in self._shapes:
            return weight, Slice(module, f"{module}.bias", None, weight.span)
        return (weight,)

    def bias(self, linear: Linear) -> str | None:
        """The tensor that a linear layer adds to its output, if it has one."""
        weight, expert = whole_name(self.rows(linear).tensor)
        if expert is None:
            name = f"{self.name(linear.module)}.bias"
            return name if name in self else None
        return part_name(f"{weight}_bias", expert) if f"{weight}_bias" in self else None

    def _whole(self, linear: Linear, axis: int) -> Slice:
        module = self.name(linear.module)
        tensor, share = f"{module}.weight", 1.0
        aliases: tuple[str, ...] = ()
        if isinstance(linear, ExpertLinear):
            share = linear.share
            if linear.part:
                tensor = linear.part
                aliases = (whole_name(tensor)[0].removesuffix(".weight"),)
        shape = self.shape(tensor)
        if len(shape) != 2:
            raise SmoothError(f"{tensor} has the shape {shape}, and should be a matrix.")
        span = Span(0, shape[axis])
        return Slice(module, tensor, axis, span, 0.0, linear.quantized, aliases, share)

    def shape(self, name: str) -> tuple[int, ...]:
        tensor, expert = whole_name(name)
        if tensor not in self._shapes:
            inside = [other for other in self._shapes if other.startswith(f"{self.layer}.")]
            hint = (
                f"Nearest: {nearest(tensor, inside)}." if inside else "The whole layer is missing."
            )
            raise SmoothError(
                f"The model has no tensor {tensor}, which its architecture needs. {hint}"
            )
        return self._shapes[tensor][expert is not None :]
