"""The ways in which a quantized source stores a matrix, and how each is decoded."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ray_smooth.checkpoint.shards import FLOATS
from ray_smooth.errors import SmoothError

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Encoding:
    """`rows` by `columns` values share a step, and None stands for all.

    Its tensors go by compressed-tensors' names, such as `weight_packed` and `weight_scale`.
    """

    type: Literal["int", "fp"]
    bits: int
    rows: int | None
    columns: int | None
    packed: bool = False
    symmetric: bool = True

    @property
    def numbers(self) -> str:
        """The name of its number type, as the schemes spell it."""
        return "nvfp4" if (self.type, self.bits) == ("fp", 4) else f"{self.type}{self.bits}"

    @property
    def stored_dtype(self) -> str:
        if self.packed:
            return "I32" if self.type == "int" else "U8"
        return "I8" if self.type == "int" else "F8_E4M3"

    @property
    def required(self) -> list[str]:
        """The tensors that must lie beside the levels."""
        wanted = {
            "weight_scale": True,
            "weight_global_scale": self.numbers == "nvfp4",
            "weight_zero_point": not self.symmetric,
        }
        return [key for key, needed in wanted.items() if needed]

    @property
    def scale_dtypes(self) -> Collection[str]:
        return *FLOATS, "F8_E4M3"

    def holds(self, dtype: str, stored: Shape) -> bool:
        """Whether its levels can be stored so. Only FP8 stacks a layer's experts."""
        return dtype == self.stored_dtype and (len(stored) == 2 or dtype == "F8_E4M3")

    def shape(self, stored: Shape) -> Shape:
        """The shape of the values, from that of the stored levels."""
        word = {"I32": 32, "U8": 8}.get(self.stored_dtype, self.bits)
        return *stored[:-1], stored[-1] * word // self.bits

    def steps(self, stored: Shape) -> Shape:
        """The shape of the scales. The last block of each side may be shorter."""
        *experts, rows, columns = self.shape(stored)
        sides = (rows, self.rows), (columns, self.columns)
        return *experts, *(math.ceil(length / (size or length)) for length, size in sides)

    def takes(self, stored: Shape, scale: Shape) -> bool:
        steps = self.steps(stored)
        return scale == steps or (steps[-1] == 1 and math.prod(scale) == math.prod(steps))

    def decode(self, stored: Mapping[str, Tensor]) -> Tensor:
        """One matrix in float32."""
        from compressed_tensors.compressors import unpack_fp4_from_uint8, unpack_from_int32
        from compressed_tensors.quantization import dequantize

        levels = stored["weight_packed" if self.packed else "weight"]
        shape, steps = torch.Size(self.shape(levels.shape)), self.steps(levels.shape)
        zeros = None if self.symmetric else stored["weight_zero_point"]
        if self.packed and self.type == "int":
            levels = unpack_from_int32(levels, self.bits, shape)
            if zeros is not None and zeros.dtype == torch.int32:
                zeros = unpack_from_int32(zeros, self.bits, torch.Size(steps), packed_dim=0)
        elif self.packed:
            levels = unpack_fp4_from_uint8(levels, shape[0], shape[1], torch.float32)
        values: Tensor = dequantize(
            levels,
            stored["weight_scale"].float().view(steps),
            zeros if zeros is None else zeros.view(steps),
            args=self._arguments(),
            g_idx=stored.get("weight_g_idx"),
            global_scale=stored.get("weight_global_scale"),
        )
        return values

    def _arguments(self) -> Any:
        from compressed_tensors.quantization import QuantizationArgs

        fields: dict[str, Any] = {"strategy": "channel" if self.rows else "tensor"}
        if self.columns and self.rows == 1:
            fields = {"strategy": "group", "group_size": self.columns}
        elif self.columns:
            fields = {"strategy": "block", "block_structure": [self.rows, self.columns]}
        return QuantizationArgs(**fields)


@dataclass(frozen=True)
class Mxfp4(Encoding):
    """gpt-oss's experts. 32 values share a power of two, and each matrix is stored transposed."""

    type: Literal["int", "fp"] = "fp"
    bits: int = 4
    rows: int | None = 1
    columns: int | None = 32
    packed: bool = True

    @property
    def numbers(self) -> str:
        return "mxfp4"

    @property
    def scale_dtypes(self) -> Collection[str]:
        return ("U8",)  # exponents

    def holds(self, dtype: str, stored: Shape) -> bool:
        return dtype == "U8" and len(stored) == 4 and stored[-1] == 16

    def takes(self, stored: Shape, scale: Shape) -> bool:
        return scale == self.steps(stored)

    def shape(self, stored: Shape) -> Shape:
        *experts, outputs, groups, size = stored
        return *experts, groups * size * 2, outputs

    def steps(self, stored: Shape) -> Shape:
        return stored[:-1]

    def decode(self, stored: Mapping[str, Tensor]) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        blocks, scales = stored["weight_packed"][None], stored["weight_scale"][None]
        return convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0]


def declared_encodings(quantization: Mapping[str, Any]) -> list[Encoding]:
    """The encodings that a config's `quantization_config` allows."""
    try:
        if quantization["quant_method"] == "mxfp4":
            return [Mxfp4()]
        if quantization["quant_method"] == "fp8":
            rows, columns = map(int, quantization.get("weight_block_size") or (0, 0))
            blocks = [Encoding("fp", 8, rows, columns)] if rows else []
            return [*blocks, Encoding("fp", 8, None, None)]
        groups = (quantization.get("config_groups") or {}).values()
        return [
            _of_group(group["weights"], group.get("format") or quantization["format"])
            for group in groups
            if group.get("weights")
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SmoothError(f"The model's quantization_config is damaged ({error!r}).") from None


def _of_group(weights: Mapping[str, Any], form: str) -> Encoding:
    bits, integer, strategy = (
        int(weights["num_bits"]),
        weights["type"] == "int",
        weights["strategy"],
    )
    known = {
        "pack-quantized": integer and bits in (2, 4, 8),
        "nvfp4-pack-quantized": True,
        "int-quantized": True,
        "float-quantized": bits == 8,
        "naive-quantized": integer or bits == 8,
    }
    if not known.get(form):
        raise SmoothError(
            f"The model is stored in compressed-tensors' {form} format with {bits} bits, which "
            "ray-smooth cannot decode. Smooth the original model."
        )
    rows: int | None = None if strategy == "tensor" else 1
    columns = int(weights["group_size"]) if strategy in ("group", "tensor_group") else None
    if strategy == "block":
        rows, columns = map(int, weights["block_structure"])
    packed, symmetric = "pack" in form, weights.get("symmetric", True)
    return Encoding("int" if integer else "fp", bits, rows, columns, packed, symmetric)
