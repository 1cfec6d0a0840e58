"""How an evaluator quantizes each layer, with nothing of the other layers in its memory."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.export.levels import LevelReader
from ray_smooth.export.ranges import static_ranges
from ray_smooth.export.selection import Selection
from ray_smooth.export.tensors import AlreadyQuantized, QuantizedModel
from ray_smooth.plan.site import Layer
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.utils.packed import Packed


@dataclass(frozen=True)
class LayerRecipe:
    selection: Selection
    folds: SavedFolds
    levels: LevelReader
    ranges: Mapping[str, float]
    unsmoothed_ranges: Mapping[str, float]

    def quantized(self, weights: Weights, smoothed: bool) -> QuantizedModel:
        """The layer as it is exported, or else unsmoothed and rounded to nearest."""
        if not smoothed:
            return QuantizedModel(weights, self.selection, Folds(), self.unsmoothed_ranges)
        folds = self.folds.load(weights.device)
        return QuantizedModel(weights, self.selection, folds, self.ranges, self.levels)


class StoredRecipe(LayerRecipe):
    """For a checkpoint that is quantized already."""

    @classmethod
    def of(cls, selection: Selection, ranges: Mapping[str, float]) -> Self:
        own = {tap: ranges[tap] for tap in selection.static_taps}
        return cls(selection, SavedFolds((), Shards(Path(), {})), LevelReader({}), own, {})

    def quantized(self, weights: Weights, smoothed: bool) -> QuantizedModel:
        return AlreadyQuantized(weights, self.selection, Folds(), self.ranges)


def ends_recipe(selection: Selection, folds: SavedFolds, levels: LevelReader) -> LayerRecipe | None:
    """For the head, the embedding and the towers, if any of them is quantized."""
    if not (ends := selection.ends()).projections:
        return None
    return LayerRecipe(ends, folds.only([]), levels.only(ends.schemes), {}, {})


def layer_recipes(
    layers: Sequence[Layer],
    selection: Selection,
    folds: SavedFolds,
    stats: Path,
    levels: LevelReader,
    aligned: Set[str] = frozenset(),
) -> Mapping[Layer, LayerRecipe]:
    smoothed = static_ranges(selection, stats, folds.load(), aligned)
    unsmoothed = static_ranges(selection, stats, Folds())
    own_folds = folds.by_layer(layers)
    return Packed(
        {
            layer: LayerRecipe(
                selection=own,
                folds=own_folds[layer],
                levels=levels.only(own.schemes),
                ranges={tap: smoothed[tap] for tap in own.static_taps},
                unsmoothed_ranges={tap: unsmoothed[tap] for tap in own.static_taps},
            )
            for layer, own in selection.by_layer(layers).items()
        }
    )
