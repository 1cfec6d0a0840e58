"""How an evaluator quantizes each layer, with nothing of the other layers in its memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.export.levels import LevelReader
from ray_smooth.export.ranges import static_ranges
from ray_smooth.export.selection import Selection
from ray_smooth.export.tensors import QuantizedModel
from ray_smooth.plan.site import Layer
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.utils.packed import Packed


@dataclass(frozen=True)
class LayerRecipe:
    selection: Selection
    folds: SavedFolds
    levels: LevelReader | None
    ranges: Mapping[str, float]
    unsmoothed_ranges: Mapping[str, float]

    def quantized(self, weights: Weights, smoothed: bool) -> QuantizedModel:
        """The layer as it is exported, or else unsmoothed and rounded to nearest."""
        if not smoothed:
            return QuantizedModel(weights, self.selection, Folds(), self.unsmoothed_ranges)
        folds = self.folds.load(weights.device)
        return QuantizedModel(weights, self.selection, folds, self.ranges, self.levels)


def ends_recipe(selection: Selection, folds: SavedFolds, levels: Path | None) -> LayerRecipe | None:
    """For the head, the embedding and the towers, if any of them is quantized."""
    if not (ends := selection.ends()).projections:
        return None
    reader = LevelReader.open(levels).only(ends.schemes) if levels else None
    return LayerRecipe(ends, folds.only([]), reader, {}, {})


def layer_recipes(
    layers: Sequence[Layer],
    selection: Selection,
    folds: SavedFolds,
    stats: Path,
    levels: Path | None,
) -> Mapping[Layer, LayerRecipe]:
    smoothed, unsmoothed = (static_ranges(selection, stats, one) for one in (folds.load(), Folds()))
    reader, own_folds = LevelReader.open(levels) if levels else None, folds.by_layer(layers)
    return Packed(
        {
            layer: LayerRecipe(
                selection=own,
                folds=own_folds[layer],
                levels=reader.only(own.schemes) if reader else None,
                ranges={tap: smoothed[tap] for tap in own.static_taps},
                unsmoothed_ranges={tap: unsmoothed[tap] for tap in own.static_taps},
            )
            for layer, own in selection.by_layer(layers).items()
        }
    )
