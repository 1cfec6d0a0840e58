"""A quantized checkpoint, seen as the unquantized one that it stands for."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from torch import Tensor, uint8

from ray_smooth.checkpoint.encodings import Encoding, declared_encodings
from ray_smooth.checkpoint.shards import FLOATS, Entry, Shards
from ray_smooth.checkpoint.source import Source
from ray_smooth.errors import SmoothError

# What follows a matrix's name in those of its other tensors, and compressed-tensors' name for each.
_PARTS = {f"_{key}": f"weight_{key}" for key in ("global_scale", "zero_point", "g_idx", "shape")}
_PARTS |= dict.fromkeys(("_scale", "_scale_inv", "_scales"), "weight_scale")
_WEIGHT_SCALES = (".weight_scale", "_scale_inv", "_proj_scales")
# The scales of activations and of the KV cache. Smoothing makes them wrong.
_DROPPED = (
    *(f".{x}_{key}" for x in ("input", "output", *"qkv", "kv") for key in ("scale", "zero_point")),
    *(".input_global_scale", "activation_scale"),
)
_OF_A_QUANTIZER = re.compile(r"\.(qweight|W_q|codes|absmax|quant_state.*|SCB|scales|weight_scale)$")
_DECODED_DTYPES = {"float16": "F16", "float32": "F32"}


@dataclass(frozen=True)
class DecodedEntry(Entry):
    """A matrix whose values come from the `stored` tensors. Its size is that of the values."""

    encoding: Encoding
    stored: Mapping[str, Entry]

    def parts(self) -> list[Entry]:
        slices = zip(*(entry.parts() for entry in self.stored.values()), strict=True)
        one = replace(self, size=self.size // self.shape[0], shape=self.shape[1:])
        return [replace(one, stored=dict(zip(self.stored, own, strict=True))) for own in slices]


@dataclass(frozen=True)
class DecodedShards(Shards):
    """Decodes each quantized matrix as it is read. `stored` has the files' own entries."""

    stored: Shards = field(kw_only=True)

    def only(self, names: Iterable[str]) -> Self:
        return replace(super().only(names), stored=self.stored.only(()))

    def stored_entries(self) -> Iterator[Entry]:
        for entry in self.entries.values():
            yield from entry.stored.values() if isinstance(entry, DecodedEntry) else [entry]

    def stored_size(self) -> int:
        return self.stored.size()

    def read_bytes(self, name: str, offset: int = 0, limit: int | None = None) -> Tensor:
        entry = self.entries[name]
        if not isinstance(entry, DecodedEntry):
            return super().read_bytes(name, offset, limit)
        if name in self._latest:
            data = self._latest[name]
        else:
            data = self._decode(name, entry).to(FLOATS[entry.dtype]).flatten().view(uint8)
        self._latest.clear()
        if limit is None:
            return data[offset:]
        self._latest[name] = data
        return data[offset : offset + limit].clone()

    def read_stored(self, name: str, keys: Collection[str] = ()) -> dict[str, Tensor]:
        """A quantized matrix's own tensors, under compressed-tensors' names."""
        entry = self.entries[name]
        assert isinstance(entry, DecodedEntry)
        own = Shards(self.folder, {f"{name}: {key}": part for key, part in entry.stored.items()})
        own = own.on(self.device, self.held)
        return {key: own.read(f"{name}: {key}") for key in keys or entry.stored}

    def _decode(self, name: str, entry: DecodedEntry) -> Tensor:
        stored = self.read_stored(name)
        if "weight_shape" in stored and tuple(stored["weight_shape"].tolist()) != entry.shape:
            raise SmoothError(
                f"{name}_shape says {tuple(stored['weight_shape'].tolist())}, but with "
                f"{entry.encoding.format.levels.bits} bits the packed levels give {entry.shape}."
            )
        if len(entry.shape) == 2:
            return entry.encoding.decode(stored)
        values = stored["weight_scale"].new_empty(entry.shape, dtype=FLOATS[entry.dtype])
        for expert, matrix in enumerate(values):
            matrix.copy_(entry.encoding.decode({key: x[expert] for key, x in stored.items()}))
        return values

    @cached_property
    def _latest(self) -> dict[str, Tensor]:
        """The matrix that is being read in blocks."""
        return {}

    def stamp(self) -> str:
        return self.stored.stamp()

    def sample_digest(self) -> str:
        return self.stored.sample_digest()

    def content_digest(self) -> str:
        return self.stored.content_digest()


def decoded(source: Source, stored: Shards) -> Shards:
    """The shards under the names and shapes of the unquantized model. It reads no tensor."""
    if not (quantization := source.quantization()):
        if (declared := source.declared_quantization()) and is_quantized(stored):
            raise source.undecodable(declared[0])
        return stored
    encodings, config = declared_encodings(quantization), source.plain_config()
    parts = config, config.get("text_config") or {}
    named = [part.get(key) for part in parts for key in ("dtype", "torch_dtype")]
    dtype = _DECODED_DTYPES.get(str(next(filter(None, named), None)), "BF16")
    entries: dict[str, Entry] = {}
    used: set[str] = set()
    for name, entry in stored.entries.items():
        if name.endswith(_DROPPED):
            continue
        if not _holds_levels(name, entry):
            entries[name] = entry
            continue
        matrix = name.removesuffix("_packed").removesuffix("_blocks")
        beside = {
            matrix + end: key for end, key in _PARTS.items() if matrix + end in stored.entries
        }
        used.update(beside)
        own = {key: stored.entries[other] for other, key in beside.items()}
        encoding = _fitting(name, entry, own, encodings)
        own[encoding.format.packing.key] = entry
        shape = encoding.shape(entry.shape)
        size = math.prod(shape) * FLOATS[dtype].itemsize
        entries[matrix] = DecodedEntry(entry.file, entry.start, size, dtype, shape, encoding, own)
    entries = {name: entry for name, entry in entries.items() if name not in used}
    if stray := [name for name in entries if name.endswith(_WEIGHT_SCALES)]:
        raise SmoothError(
            f"{stray[0]} is a scale with no quantized weight beside it. If the weights are "
            "decoded already, remove their scales."
        )
    return DecodedShards(stored.folder, entries, stored.revision, stored=stored)


def is_quantized(stored: Shards) -> bool:
    """Whether the tensors are, in any form. A config may name a method that was undone."""
    return any(
        _holds_levels(name, entry)
        or _OF_A_QUANTIZER.search(name)
        or (name.endswith(".weight") and entry.dtype not in FLOATS)
        for name, entry in stored.entries.items()
    )


def _holds_levels(name: str, entry: Entry) -> bool:
    narrow = entry.dtype in ("F8_E4M3", "I8") and len(entry.shape) in (2, 3)
    return name.endswith((".weight_packed", "_proj_blocks")) or (
        narrow and not name.endswith(tuple(_PARTS))
    )


def _fitting(
    name: str, levels: Entry, beside: Mapping[str, Entry], encodings: Sequence[Encoding]
) -> Encoding:
    """The declared encoding that these tensors have. Loaders spell a config's targets apart."""
    alike = [one for one in encodings if one.holds(levels.dtype, levels.shape)]
    if not alike:
        raise SmoothError(
            f"{name} is stored as {levels.dtype}, which no scheme of the quantization_config has "
            f"in the shape {levels.shape}."
        )
    whole = [one for one in alike if beside.keys() >= set(one.required)]
    if not whole:
        missing = next(key for key in alike[0].required if key not in beside)
        raise SmoothError(f"{name} is quantized, and the checkpoint lacks its {missing}.")
    scale = beside["weight_scale"]
    if not (whole := [one for one in whole if scale.dtype in one.scale_dtypes]):
        raise SmoothError(f"The scales of {name} are {scale.dtype}, which ray-smooth cannot read.")
    fitting = [one for one in whole if one.takes(levels.shape, scale.shape)]
    if not fitting:
        raise SmoothError(
            f"The scales of {name} have the shape {scale.shape}, and the quantization_config "
            f"gives {whole[0].steps(levels.shape)}."
        )
    return max(fitting, key=lambda one: one.format.zero_point)  # zero points are there to be used
