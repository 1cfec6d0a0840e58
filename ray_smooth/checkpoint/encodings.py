"""Finds the number formats that a quantized source declares, and the shapes of their tensors."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, uint8

from ray_smooth.checkpoint.shards import DTYPES, FLOATS
from ray_smooth.errors import SmoothError
from ray_smooth.numbers.formats import FORMATS, NumberFormat
from ray_smooth.numbers.levels import integers
from ray_smooth.numbers.packing import FP8_BYTES, INTEGER_BYTES, Stored, integer_words

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Encoding:
    """A format's tensors in a source. They go by compressed-tensors' names, like `weight_scale`."""

    format: NumberFormat

    @property
    def required(self) -> list[str]:
        """The tensors that must lie beside the levels."""
        zeros = ["weight_zero_point"] if self.format.zero_point else []
        return [*sorted(self.format.steps.describe(()), key=len), *zeros]

    @property
    def scale_dtypes(self) -> Collection[str]:
        return ("U8",) if self.format.steps.dtype == uint8 else (*FLOATS, "F8_E4M3")

    def holds(self, dtype: str, stored: Shape) -> bool:
        """Whether its levels can be stored so. Only FP8 stacks a layer's experts."""
        is_word = DTYPES.get(dtype) == self.format.packing.dtype
        return is_word and (len(stored) == 2 or dtype == "F8_E4M3")

    def shape(self, stored: Shape) -> Shape:
        """The shape of the values, from that of the stored levels."""
        return *stored[:-1], stored[-1] * self.format.packing.per_word

    def steps(self, stored: Shape) -> Shape:
        *experts, rows, columns = self.shape(stored)
        return *experts, *self.format.step_shape(rows, columns)

    def takes(self, stored: Shape, scale: Shape) -> bool:
        steps = self.steps(stored)
        return scale == steps or (steps[-1] == 1 and math.prod(scale) == math.prod(steps))

    def decode(self, stored: Stored) -> Tensor:
        """One matrix in float32."""
        return self.format.unpack(stored).values()


@dataclass(frozen=True)
class TransposedBlocks(Encoding):
    """Stacked experts whose groups have an axis of their own. Each matrix is stored transposed."""

    def holds(self, dtype: str, stored: Shape) -> bool:
        return dtype == "U8" and len(stored) == 4 and 2 * stored[-1] == self.format.columns

    def shape(self, stored: Shape) -> Shape:
        *experts, outputs, groups, size = stored
        return *experts, groups * size * 2, outputs

    def steps(self, stored: Shape) -> Shape:
        return stored[:-1]

    def decode(self, stored: Stored) -> Tensor:
        return super().decode({**stored, "weight_packed": stored["weight_packed"].flatten(1)}).T


def declared_encodings(quantization: Mapping[str, Any]) -> list[Encoding]:
    """The encodings that a config's `quantization_config` allows."""
    try:
        if quantization["quant_method"] == "mxfp4":
            return [TransposedBlocks(FORMATS["mxfp4"])]
        if quantization["quant_method"] == "fp8":
            rows, columns = map(int, quantization.get("weight_block_size") or (0, 0))
            shares = [(rows, columns), (None, None)] if rows else [(None, None)]
            return [Encoding(replace(FORMATS["fp8"], rows=r, columns=c)) for r, c in shares]
        groups = (quantization.get("config_groups") or {}).values()
        return [
            _of_group(group["weights"], group.get("format") or quantization["format"])
            for group in groups
            if group.get("weights")
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SmoothError(f"The model's quantization_config is damaged ({error!r}).") from None


def _of_group(weights: Mapping[str, Any], form: str) -> Encoding:
    bits, strategy = int(weights["num_bits"]), weights["strategy"]
    integer = replace(FORMATS["int8"], levels=integers(bits))
    # A config that mixes types may name only one format, and these three store a byte alike.
    in_bytes = INTEGER_BYTES.name, FP8_BYTES.name, "naive-quantized"
    if weights["type"] != "int":
        known = {FORMATS[name].packing.name: FORMATS[name] for name in ("nvfp4", "mxfp4", "mxfp8")}
        known |= dict.fromkeys(in_bytes, FORMATS["fp8"])
    else:
        known = dict.fromkeys(in_bytes, integer)
        if bits in (2, 4, 8):
            known["pack-quantized"] = replace(integer, packing=integer_words(bits))
    if form not in known or known[form].levels.bits != bits:
        raise SmoothError(
            f"The model is stored in compressed-tensors' {form} format with {bits} bits, which "
            "ray-smooth cannot decode. Smooth the original model."
        )
    rows: int | None = None if strategy == "tensor" else 1
    columns = int(weights["group_size"]) if strategy in ("group", "tensor_group") else None
    if strategy == "block":
        rows, columns = map(int, weights["block_structure"])
    zero_point = not weights.get("symmetric", True)
    return Encoding(replace(known[form], rows=rows, columns=columns, zero_point=zero_point))
