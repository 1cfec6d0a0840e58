"""Runs the original and its quantized forms on text, in float32 and one layer at a time."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.corpus.chunks import INPUT_NAMES, Corpus
from ray_smooth.export.levels import LevelReader
from ray_smooth.export.ranges import static_ranges
from ray_smooth.export.selection import Selection
from ray_smooth.export.tensors import QuantizedModel
from ray_smooth.modeling.streamed import State, StreamedModel
from ray_smooth.plan.site import Layer, Site
from ray_smooth.quality.predictions import ORIGINAL, SMOOTHED, Comparison
from ray_smooth.quality.simulate import ActivationRounding
from ray_smooth.quality.whole_model import CheckResult, WholeModelCheck
from ray_smooth.search.results import load_folds


@dataclass(frozen=True)
class Outputs:
    """What one variant made of the text."""

    states: list[State]  # the last layer's output for each sequence
    checked: CheckResult | None
    overflow: dict[str, Any] | None


@dataclass(frozen=True)
class Evaluator:
    """It works from the source, the scales and the levels, and needs no written checkpoint."""

    source: Weights
    layers: Sequence[Layer]
    base: str
    text: Corpus
    selection: Selection
    sites: Sequence[Site]
    scales: Path
    stats: Path
    levels: Path | None = None
    check: WholeModelCheck | None = None  # it goes through the layers with the smoothed variant
    unrotated: Weights | None = None  # the original, if `source` is a rotation of it

    @torch.no_grad()
    def run(self, variant: str, device: torch.device) -> Outputs:
        quantized, exact = self.quantized(variant), variant == ORIGINAL
        rounding = ActivationRounding(self.selection, quantized.ranges)
        model, batches = self.model(variant, device), self.batches(device)
        states: list[State] = [{} for _ in batches]
        check = self.check if variant == SMOOTHED else None

        def form(name: str, tensor: Tensor) -> Tensor:
            return tensor if exact else quantized.served(name, tensor.to(device))

        with check.passes(model) if check else nullcontext() as passes:
            for layer in self.layers:
                tensors = model.read(layer)
                if passes:
                    passes.run_layer(layer, tensors)
                with (
                    nullcontext() if exact else rounding.attach(model.modules.get, layer),
                    model.loaded(layer, tensors, form),
                ):
                    del tensors
                    for inputs, state in zip(batches, states, strict=True):
                        model.advance(layer, inputs, state)
            checked = passes.result() if passes else None
        return Outputs(tree_map_only(Tensor, Tensor.cpu, states), checked, rounding.overflow())

    @torch.no_grad()
    def compare(
        self,
        states: Mapping[str, list[State]],
        answers: Sequence[np.ndarray] | None,
        by_token: bool,
        device: torch.device,
    ) -> dict[str, Any]:
        """The figures of the variants in `states`, of which the original must be the first.

        `answers` marks the assistant's tokens. `by_token` adds what a server is compared with.
        """
        models = dict.fromkeys(states, self.model(SMOOTHED, device))
        if self.unrotated:
            models[ORIGINAL] = self.model(ORIGINAL, device)
        comparison = Comparison(models)
        for number, inputs in enumerate(self.batches(device)):
            own = {variant: some[number] for variant, some in states.items()}
            comparison.add(inputs, tree_map_only(Tensor, lambda x: x.to(device), own))
        figures = comparison.figures()
        if answers:
            figures["assistant"] = comparison.figures_of(answers)
        if by_token:
            figures["log_probs"] = {v: comparison.log_probs(v) for v in (ORIGINAL, SMOOTHED)}
        return figures

    def score(self, original: list[State], device: torch.device) -> dict[str, Any]:
        """Run the smoothed variant, and compare it with these outputs of the original."""
        states = {ORIGINAL: original, SMOOTHED: self.run(SMOOTHED, device).states}
        return self.compare(states, None, False, device)

    def quantized(self, variant: str) -> QuantizedModel:
        smoothed = variant == SMOOTHED
        folds = load_folds(self.scales, self.sites) if smoothed else Folds()
        ranges = static_ranges(self.selection, self.stats, folds)
        levels = LevelReader.open(self.levels) if self.levels and smoothed else None
        return QuantizedModel(self.source, self.selection, folds, ranges, levels)

    def model(self, variant: str, device: torch.device) -> StreamedModel:
        weights = self.unrotated if self.unrotated and variant == ORIGINAL else self.source
        return StreamedModel(weights, self.layers, self.base, torch.float32, device, head=True)

    def batches(self, device: torch.device) -> list[dict[str, Tensor]]:
        return [
            {
                INPUT_NAMES[stream]: torch.tensor(ids, dtype=torch.long, device=device)[None]
                for stream, ids in zip(chunk.streams, sequence, strict=True)
            }
            for chunk in self.text.chunks
            for sequence in zip(*chunk.streams.values(), strict=True)
        ]
