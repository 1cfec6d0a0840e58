"""A converter's work: writes and gates one layer of the model and of the export."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, Self

from torch import Tensor

from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.fold import Edit, Folds, edits_by_tensor, sites_of
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.weights import Weights, require_finite
from ray_smooth.checkpoint.writer import Checksums, ShardWriter
from ray_smooth.export.contents import Contents
from ray_smooth.export.levels import LevelReader
from ray_smooth.export.selection import Selection
from ray_smooth.export.tensors import QuantizedModel
from ray_smooth.gate.decoding import verify_quantized
from ray_smooth.gate.verify import verify_layer
from ray_smooth.plan.site import Layer
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.stages.writing import written
from ray_smooth.streaming.workspace import Visit, Workspace
from ray_smooth.utils.devices import CPU


@dataclass(frozen=True)
class Export:
    target: Shards
    selection: Selection
    ranges: Mapping[str, float]
    levels: LevelReader | None
    moved: Mapping[str, str]

    def only(self, names: Sequence[str], source: Weights) -> Self:
        """What it takes to export these tensors of the source."""
        selection = self.selection.only(dict.fromkeys(names))
        moved = {name: self.moved[name] for name in names if name in self.moved}
        contents = Contents(source, QuantizedModel(source, selection, Folds(), {}), moved)
        written = [name for name in names if name not in contents]
        written += [own for name in names for own in contents.describe(name)]
        return replace(
            self,
            target=self.target.only(written),
            selection=selection,
            ranges={tap: self.ranges[tap] for tap in selection.static_taps},
            levels=self.levels.only(selection.schemes) if self.levels else None,
            moved=moved,
        )


@dataclass(frozen=True)
class Converter(Visit):
    """Writes the tensors of `names` to the model and the export, and gates the `gated` layer."""

    source: Weights
    saved: SavedFolds
    model: Shards | None
    export: Export | None = None
    names: Sequence[str] = ()
    gated: Layer | None = None
    stress: bool = False

    def only(self, names: Sequence[str]) -> Self:
        """A converter for these tensors, which knows nothing of the rest of the model."""
        export = self.export.only(names, self.source) if self.export else None
        read = dict.fromkeys([*names, *(export.selection.by_tensor if export else ())])
        sites = sites_of(edit for name in read for edit in self._edits.get(name, ()))
        # In another order, a tensor with two scales would differ in its last bits.
        sites.sort(key=lambda site: self._order[site.name])
        model = self.model.only(names) if self.model else None
        source, saved = self.source.only(read), self.saved.only(sites)
        return replace(self, source=source, saved=saved, model=model, export=export, names=names)

    @cached_property
    def _edits(self) -> dict[str, list[Edit]]:
        return edits_by_tensor(self.saved.sites)

    @cached_property
    def _order(self) -> dict[str, int]:
        return {site.name: place for place, site in enumerate(self.saved.sites)}

    def reads(self) -> Sequence[Shards]:
        """Nothing for a mere copy, which goes a block at a time."""
        if not (self.gated or (self.export and self.export.selection.projections)):
            return ()
        levels = self.export.levels if self.export else None
        return [self.source.shards, *(levels.shards() if levels else ())]

    def finish(self, space: Workspace) -> dict[str, Any]:
        source, folds = space.weights(self.source), self.saved.load(space.device)
        sums: dict[str, Checksums] = {}
        with ExitStack() as stack:

            def opened(target: Shards) -> ShardWriter:
                shards = stack.enter_context(writer.writing(target))
                sums[target.folder.name] = shards.checksums
                return shards

            tensors = _TensorWriter(source, folds, opened(self.model) if self.model else None)
            if own := self.export:
                quantized = QuantizedModel(source, own.selection, folds, own.ranges, own.levels)
                contents = Contents(source, quantized, own.moved)
                tensors = replace(tensors, export=opened(own.target), contents=contents)
            for name in self.names:
                tensors.write(name)
            errors = {}
            if layer := self.gated:
                found = verify_layer(layer, source, tensors.in_blocks, folds, self.stress)
                errors[layer.name] = found
        return written(sums, errors)


@dataclass(frozen=True)
class _TensorWriter:
    """One read of a tensor feeds the model and the export."""

    source: Weights
    folds: Folds
    model: ShardWriter | None
    export: ShardWriter | None = None
    contents: Contents | None = None
    # Of the tensors that were folded in another way than the gate's, for it to compare.
    in_blocks: Checksums = field(default_factory=dict)

    def write(self, name: str) -> None:
        contents, edits = self.contents, self.folds.edits.get(name, ())
        is_replaced = contents is not None and name in contents
        plain = [one for one in (self.model, None if is_replaced else self.export) if one]
        folded = cache(partial(self._folded, name))  # stored levels need no values
        by_row = self.source.device == CPU and all(edit.part.axis is not None for edit in edits)
        if is_replaced or (edits and not by_row):
            for shard in plain:
                shard.put(name, folded().to(self.source.dtypes[name]))
        elif edits:
            for first_row, block in self.folds.apply_in_blocks(name, self.source):
                for shard in plain:
                    shard.put(name, block, first_row)
            self.in_blocks[name] = plain[0].checksums[name]
        else:
            writer.copy_tensor(self.source, name, plain)
        if contents and self.export:
            modules = {}
            for projection in contents.model.projections.get(name, ()):
                modules[projection], sums = contents.model.encode(projection, folded)
                verify_quantized(contents.model, projection, modules[projection], sums)
            for own, values in contents.named(name, modules).items():
                self.export.put(own, values)
            if name in contents.moved:
                self.export.put(contents.moved[name], folded().to(self.source.dtypes[name]))

    def _folded(self, name: str) -> Tensor:
        tensor = self.source.read(name)
        require_finite(name, tensor)
        return self.folds.apply(name, tensor)
