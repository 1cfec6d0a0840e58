"""How compressed-tensors stores a quantized matrix. Tensors' names are relative to its module."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ray_smooth.checkpoint.writer import TensorSpec
from ray_smooth.numbers.groups import grouped, ungrouped
from ray_smooth.numbers.quantizers import Scheme, global_scale, quantize, step_for

ONE_SCALE = TensorSpec(torch.float32, (1,))

Stored = Mapping[str, Tensor]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Rounded:
    """A matrix as levels and steps, before any packing."""

    levels_OGc: Tensor
    step_OG: Tensor
    columns: int
    shared_absmax: Tensor | None  # the range that gave a step for all of it, or a global scale

    def values(self) -> Tensor:
        """The float32 matrix that a server computes with."""
        return ungrouped(self.levels_OGc * self.step_OG[..., None], self.columns)


@dataclass(frozen=True)
class StoredFormat:
    """One byte for each level, and a step for each group of them. `dtype` is the model's."""

    scheme: Scheme
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return "int-quantized" if self.scheme.weights.numbers.integer else "float-quantized"

    @property
    def step_dtype(self) -> torch.dtype:
        return torch.float32 if self.scheme.weights.numbers.bits == 8 else self.dtype

    def nearest(self, w_OC: Tensor, shared_absmax: Tensor | None) -> Rounded:
        """Round each weight by itself, with steps from the largest values."""
        levels_OGc, step_OG = quantize(w_OC, self.scheme.weights, shared_absmax)
        return Rounded(levels_OGc, step_OG, w_OC.shape[1], shared_absmax)

    def describe(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        """The tensors that `encode` gives for a matrix of this shape."""
        quantizer = self.scheme.weights
        steps: tuple[int, ...] = (1,)
        if quantizer.rows:
            groups = math.ceil(columns / (quantizer.columns or columns))
            steps = math.ceil(rows / quantizer.rows), groups
        scale = TensorSpec(self.step_dtype, steps)
        return self._describe_levels(rows, columns) | {"weight_scale": scale}

    def encode(self, rounded: Rounded) -> dict[str, Tensor]:
        rows, step_OG = self.scheme.weights.rows, rounded.step_OG
        steps = (step_OG[::rows] if rows else step_OG[0]).to(self.step_dtype, copy=True)
        levels = self._pack(ungrouped(rounded.levels_OGc, rounded.columns))
        return levels | {"weight_scale": steps.contiguous()}

    def decode(self, stored: Stored) -> Tensor:
        """The float32 matrix that a server computes with. Its last group may be shorter."""
        quantizer, levels_OC = self.scheme.weights, self.unpack(stored).float()
        step_OG = stored["weight_scale"].float() / stored.get("weight_global_scale", 1)
        if quantizer.rows:
            step_OG = step_OG.repeat_interleave(quantizer.rows, 0)[: len(levels_OC)]
        levels_OGc = grouped(levels_OC, quantizer.columns)
        return Rounded(levels_OGc, step_OG, levels_OC.shape[1], None).values()

    def input_scale(self, absmax: Tensor) -> dict[str, Tensor]:
        """The tensor that holds the static range of the module's input, if the scheme has one."""
        activations = self.scheme.activations
        if not activations or not self.scheme.needs_range:
            return {}
        if activations.numbers.global_scale:
            return {"input_global_scale": global_scale(absmax)}
        return {"input_scale": step_for(absmax, activations)}

    def unpack(self, stored: Stored) -> Tensor:
        return stored["weight"]

    def _pack(self, levels_OC: Tensor) -> dict[str, Tensor]:
        return {"weight": levels_OC.to(self._level_dtype).contiguous()}

    def _describe_levels(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec(self._level_dtype, (rows, columns))}

    @property
    def _level_dtype(self) -> torch.dtype:
        return torch.int8 if self.scheme.weights.numbers.integer else torch.float8_e4m3fn


class _PackedInt4(StoredFormat):
    """Eight levels in each int32."""

    @property
    def name(self) -> str:
        return "pack-quantized"

    def unpack(self, stored: Stored) -> Tensor:
        from compressed_tensors.compressors import unpack_from_int32

        shape = torch.Size(stored["weight_shape"].tolist())
        return unpack_from_int32(stored["weight_packed"], 4, shape)

    def _pack(self, levels_OC: Tensor) -> dict[str, Tensor]:
        from compressed_tensors.compressors import pack_to_int32

        packed = pack_to_int32(levels_OC.to(torch.int8).contiguous(), 4)
        return {"weight_packed": packed, "weight_shape": torch.tensor(levels_OC.shape)}

    def _describe_levels(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        return {
            "weight_packed": TensorSpec(torch.int32, (rows, math.ceil(columns / 8))),
            "weight_shape": TensorSpec(torch.int64, (2,)),
        }


class _PackedNvfp4(StoredFormat):
    """Two levels in each byte. A step is its FP8 number, divided by the global scale."""

    _PACKED_VALUES = 1 << 20  # at a time, since packing takes eight floats for each

    @property
    def name(self) -> str:
        return "nvfp4-pack-quantized"

    @property
    def step_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn

    def encode(self, rounded: Rounded) -> dict[str, Tensor]:
        assert rounded.shared_absmax is not None
        scale = global_scale(rounded.shared_absmax)
        return super().encode(rounded) | {
            "weight_scale": (rounded.step_OG * scale).to(self.step_dtype).contiguous(),
            "weight_global_scale": scale.reshape(1),
        }

    def unpack(self, stored: Stored) -> Tensor:
        from compressed_tensors.compressors import unpack_fp4_from_uint8

        rows, pairs = (packed := stored["weight_packed"]).shape
        return unpack_fp4_from_uint8(packed, rows, 2 * pairs, torch.float32)

    def _pack(self, levels_OC: Tensor) -> dict[str, Tensor]:
        from compressed_tensors.compressors import pack_fp4_to_uint8

        blocks = levels_OC.split(max(self._PACKED_VALUES // levels_OC.shape[1], 1))
        return {"weight_packed": torch.cat([pack_fp4_to_uint8(block) for block in blocks])}

    def _describe_levels(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        packed = TensorSpec(torch.uint8, (rows, columns // 2))
        return {"weight_packed": packed, "weight_global_scale": ONE_SCALE}


def format_of(
    scheme: Scheme, dtype: torch.dtype = torch.bfloat16, routed: bool = False
) -> StoredFormat:
    """vLLM's GPU kernels take int4 packed. For `routed` experts in w4a8 it reads a byte each."""
    if scheme.weights.type == "nvfp4":
        return _PackedNvfp4(scheme, dtype)
    packed = scheme.weights.type == "int4" and not (routed and scheme.activations)
    return (_PackedInt4 if packed else StoredFormat)(scheme, dtype)


def in_module(module: str, own: Mapping[str, Value]) -> dict[str, Value]:
    """The same tensors, under their full names."""
    return {f"{module}.{key}": value for key, value in own.items()}
