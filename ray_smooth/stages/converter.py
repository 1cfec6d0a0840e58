"""A converter's work: writes and checks one piece of the model and of the export."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Self

import torch
from torch import Tensor

from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.fold import Edit, Folds, edits_by_tensor, sites_of
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.weights import Weights, require_finite
from ray_smooth.checkpoint.writer import ShardWriter
from ray_smooth.export.levels import LevelReader
from ray_smooth.export.selection import Selection
from ray_smooth.export.tensors import QuantizedModel, in_module
from ray_smooth.gate import verify
from ray_smooth.gate.decoding import verify_quantized
from ray_smooth.plan.site import Layer, sites_by_layer
from ray_smooth.smoothing.results import SavedFolds


@dataclass(frozen=True)
class Export:
    target: Shards
    selection: Selection
    ranges: Mapping[str, float]
    levels: LevelReader | None

    def only(self, names: Sequence[str], source: Weights) -> Self:
        """What it takes to export these tensors of the source."""
        selection = self.selection.only(dict.fromkeys(names))
        model = QuantizedModel(source, selection, Folds(), {})
        written = [name for name in names if name not in model]
        written += [own for name in names for own in model.describe(name)]
        return replace(
            self,
            target=self.target.only(written),
            selection=selection,
            ranges={tap: self.ranges[tap] for tap in selection.static_taps},
            levels=self.levels.only(selection.schemes) if self.levels else None,
        )


@dataclass(frozen=True)
class Converter:
    """Writes and checks the shards. One read of a tensor feeds the model and the export."""

    source: Weights
    saved: SavedFolds
    model: Shards | None
    export: Export | None = None

    def only(self, names: Sequence[str]) -> Self:
        """A converter for one piece, which knows nothing of the rest of the model."""
        export = self.export.only(names, self.source) if self.export else None
        read = dict.fromkeys([*names, *(export.selection.by_tensor if export else ())])
        sites = sites_of(edit for name in read for edit in self._edits.get(name, ()))
        # In another order, a tensor with two scales would differ in its last bits.
        sites.sort(key=lambda site: self._order[site.name])
        model = self.model.only(names) if self.model else None
        source, saved = self.source.only(read), self.saved.only(sites)
        return replace(self, source=source, saved=saved, model=model, export=export)

    def by_layer(self) -> dict[Layer, Self]:
        """A converter for each changed layer, which can only gate that layer."""
        found = {}
        for layer, sites in sites_by_layer(self.saved.sites).items():
            names = self.source.layer(layer.name)
            source, model = self.source.only(names), self.model.only(names) if self.model else None
            saved = self.saved.only(sites)
            found[layer] = replace(self, source=source, saved=saved, model=model, export=None)
        return found

    @cached_property
    def _edits(self) -> dict[str, list[Edit]]:
        return edits_by_tensor(self.saved.sites)

    @cached_property
    def _order(self) -> dict[str, int]:
        return {site.name: place for place, site in enumerate(self.saved.sites)}

    @cached_property
    def _folds(self) -> Folds:
        return self.saved.load()

    @cached_property
    def _quantized(self) -> QuantizedModel:
        export = self.export
        assert export
        return QuantizedModel(
            self.source, export.selection, self._folds, export.ranges, export.levels
        )

    def _folded(self, name: str) -> Tensor:
        tensor = self.source.read(name)
        require_finite(name, tensor)
        return self._folds.apply(name, tensor)

    def _quantizes(self, name: str) -> bool:
        return bool(self.export) and name in self._quantized

    def write(self, names: Sequence[str], device: torch.device) -> None:
        """Write one piece of the source, as `Shards.pieces` cuts it."""
        file = self.source.shards.file_of(names[0])
        with ExitStack() as stack:
            model = export = None
            if self.model:
                model = stack.enter_context(writer.writing(self.model, file))
            if self.export:
                export = stack.enter_context(writer.writing(self.export.target, file))
            for name in names:
                self._write_tensor(name, model, export)

    def _write_tensor(
        self, name: str, model: ShardWriter | None, export: ShardWriter | None
    ) -> None:
        quantizes, edits = self._quantizes(name), self._folds.edits.get(name, ())
        unquantized = [shard for shard in (model, None if quantizes else export) if shard]
        exported = self._quantized.cache_scales(name) if export else {}
        if quantizes or any(edit.part.axis is None for edit in edits):
            folded = cache(partial(self._folded, name))  # stored levels need no values
            for shard in unquantized:
                shard.put(name, folded().to(self.source.dtypes[name]))
            for projection in self._quantized.projections[name] if quantizes else ():
                exported |= in_module(
                    projection.module, self._quantized.encode(projection, folded)[0]
                )
        elif edits:
            for first_row, block in self._folds.apply_in_blocks(name, self.source):
                for shard in unquantized:
                    shard.put(name, block, first_row)
        else:
            writer.copy_tensor(self.source, name, unquantized)
        if export:
            for own, values in exported.items():
                export.put(own, values)

    def verify_layer(self, layer: Layer, stress: bool, device: torch.device) -> dict[str, float]:
        return verify.verify_layer(layer, self.source, self.model, self._folds, stress, device)

    def verify_piece(self, names: Sequence[str], device: torch.device) -> None:
        """Check all that `verify_layer` does not read back: the copies, and the export."""
        source, untouched = self.source.shards, [n for n in names if n not in self._folds.edits]
        if self.model:
            verify.verify_copies(source, self.model, untouched)
        if not self.export:
            return
        target = self.export.target
        verify.verify_copies(source, target, [n for n in untouched if not self._quantizes(n)])
        for name in names:
            expected = self._quantized.cache_scales(name)
            if self._quantizes(name):
                verify_quantized(target, self._quantized, name, cache(partial(self._folded, name)))
            elif name in self._folds.edits:
                expected[name] = self._quantized.served(name, self.source.read(name))
            verify.verify_written(target, expected)
