"""How compressed-tensors lays levels out in bytes. Tensors' names are relative to their module."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

Stored = Mapping[str, Tensor]

# Of FP4 at a time, since packing takes eight floats for each.
_CPU_PACKED_VALUES, _GPU_PACKED_VALUES = 1 << 20, 1 << 26


@dataclass(frozen=True)
class TensorSpec:
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Packing:
    """`per_word` levels go into each value of `dtype`. This class has one in each byte."""

    name: str  # compressed-tensors' name for the format
    dtype: torch.dtype
    per_word: int = 1

    @property
    def key(self) -> str:
        return "weight" if self.per_word == 1 else "weight_packed"

    def describe(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        return {self.key: TensorSpec(self.dtype, (rows, math.ceil(columns / self.per_word)))}

    def pack(self, levels_OC: Tensor) -> dict[str, Tensor]:
        return {self.key: levels_OC.to(self.dtype).contiguous()}

    def unpack(self, stored: Stored) -> Tensor:
        return stored[self.key]


@dataclass(frozen=True)
class IntegerWords(Packing):
    def describe(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        return super().describe(rows, columns) | {"weight_shape": TensorSpec(torch.int64, (2,))}

    def pack(self, levels_OC: Tensor, axis: int = 1) -> dict[str, Tensor]:
        from compressed_tensors.compressors import pack_to_int32

        levels_OC = levels_OC.to(torch.int8).contiguous()
        packed = pack_to_int32(levels_OC, 32 // self.per_word, packed_dim=axis).contiguous()
        return {self.key: packed, "weight_shape": torch.tensor(levels_OC.shape)}

    def unpack(self, stored: Stored, axis: int = 1) -> Tensor:
        """`axis` is the one that was packed. Without a `weight_shape`, no word has spare room."""
        from compressed_tensors.compressors import unpack_from_int32

        words = stored[self.key]
        shape = [len(words), words.shape[1]]
        shape[axis] *= self.per_word
        shape = stored["weight_shape"].tolist() if "weight_shape" in stored else shape
        return unpack_from_int32(words, 32 // self.per_word, torch.Size(shape), packed_dim=axis)


@dataclass(frozen=True)
class Fp4Pairs(Packing):
    def pack(self, levels_OC: Tensor) -> dict[str, Tensor]:
        from compressed_tensors.compressors import pack_fp4_to_uint8

        values = _CPU_PACKED_VALUES if levels_OC.is_cpu else _GPU_PACKED_VALUES
        blocks = levels_OC.split(max(values // levels_OC.shape[1], 1))
        return {self.key: torch.cat([pack_fp4_to_uint8(block) for block in blocks])}

    def unpack(self, stored: Stored) -> Tensor:
        from compressed_tensors.compressors import unpack_fp4_from_uint8

        rows, pairs = stored[self.key].shape
        return unpack_fp4_from_uint8(stored[self.key], rows, 2 * pairs, torch.float32)


def integer_words(bits: int) -> IntegerWords:
    return IntegerWords("pack-quantized", torch.int32, 32 // bits)


INTEGER_BYTES = Packing("int-quantized", torch.int8)
FP8_BYTES = Packing("float-quantized", torch.float8_e4m3fn)
FP4_PAIRS = Fp4Pairs("nvfp4-pack-quantized", torch.uint8, 2)
MXFP4_PAIRS = Fp4Pairs("mxfp4-pack-quantized", torch.uint8, 2)
MXFP8_BYTES = Packing("mxfp8-quantized", torch.float8_e4m3fn)
