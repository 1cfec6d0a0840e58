"""The converters' work: one read of each tensor feeds the smoothed model and the export."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.fold import Folds, require_finite
from ray_smooth.checkpoint.reader import Checkpoint
from ray_smooth.export.selection import Selection
from ray_smooth.export.tensors import Quantized
from ray_smooth.plan.site import Layer, Site
from ray_smooth.quality import verify
from ray_smooth.search.results import load_folds


@dataclass(frozen=True)
class Export:
    target: Checkpoint
    selection: Selection
    ranges: Mapping[str, float]


@dataclass(frozen=True)
class Conversion:
    source: Checkpoint
    sites: Sequence[Site]
    scales: Path
    model: Checkpoint | None
    export: Export | None = None

    @cached_property
    def _folds(self) -> Folds:
        return load_folds(self.scales, self.sites)

    @cached_property
    def _quantized(self) -> Quantized:
        assert self.export
        return Quantized(self.source, self.export.selection, self._folds, self.export.ranges)

    def _quantizes(self, name: str) -> bool:
        return bool(self.export) and name in self._quantized

    def write(self, names: Sequence[str], device: torch.device) -> None:
        file = self.source.entries[names[0]].file
        with ExitStack() as stack:
            model, export = (
                stack.enter_context(writer.writing(target, file)) if target else None
                for target in (self.model, self.export.target if self.export else None)
            )
            for name in names:
                self._write(name, model, export)

    def _write(self, name: str, model: writer.Shard | None, export: writer.Shard | None) -> None:
        quantizes = self._quantizes(name)
        plain = [shard for shard in (model, None if quantizes else export) if shard]
        extra = self._quantized.cache_scales(name) if export else {}
        edits = self._folds.edits.get(name, ())
        if quantizes or any(edit.part.axis is None for edit in edits):
            tensor = self.source.read(name)
            require_finite(name, tensor)
            folded = self._folds.apply(name, tensor)
            for shard in plain:
                shard.put(name, folded.to(tensor.dtype))
            if quantizes:
                extra |= self._quantized.stored(name, folded)
        else:
            offset = 0
            blocks = writer.checked_blocks(self.source, name)
            for block in self._folds.apply_in_blocks(name, self.source) if edits else blocks:
                for shard in plain:
                    shard.put(name, block, offset)
                offset += len(block)
        if export:
            for own, values in extra.items():
                export.put(own, values)

    def verify_layer(self, layer: Layer, device: torch.device) -> dict[str, float]:
        folds = self._folds
        return verify.verify_layer(
            layer, self.source, self.model, folds.edits, folds.scales, device
        )

    def verify_piece(self, names: Sequence[str], device: torch.device) -> None:
        """All that `verify_layer` does not read back: the copies, and the export."""
        untouched = [name for name in names if name not in self._folds.edits]
        if self.model:
            verify.verify_copies(self.source, self.model, untouched)
        if not self.export:
            return
        target = self.export.target
        verify.verify_copies(self.source, target, [n for n in untouched if not self._quantizes(n)])
        for name in names:
            expected = self._quantized.cache_scales(name)
            if self._quantizes(name):
                folded = self._folds.apply(name, self.source.read(name))
                expected |= self._quantized.stored(name, folded)
            elif name in self._folds.edits:
                expected[name] = self._quantized.restored(name, device)
            verify.verify_written(target, expected)
