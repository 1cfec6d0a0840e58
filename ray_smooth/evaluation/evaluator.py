"""Runs the original and its quantized forms on text, in float32 and one layer at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ray_smooth.corpus.chunks import Corpus
from ray_smooth.evaluation.predictions import ORIGINAL, SMOOTHED, Comparison
from ray_smooth.evaluation.recipes import LayerRecipe
from ray_smooth.export.served import Overflow, as_served
from ray_smooth.export.tensors import QuantizedModel
from ray_smooth.plan.site import Layer
from ray_smooth.streaming.layered import LayeredModel
from ray_smooth.streaming.model import AS_STORED, Form, StreamedModel
from ray_smooth.streaming.states import Batch, State, model_inputs, moved
from ray_smooth.streaming.walk import Forward, Visitor, walk


@dataclass(frozen=True)
class Outputs:
    """What one variant made of the text."""

    states: list[State]  # the last layer's output for each sequence
    overflow: dict[str, Any] | None


@dataclass(frozen=True)
class Evaluator:
    """It works from the source, the scales and the levels, and needs no written checkpoint."""

    source: LayeredModel
    text: Corpus
    recipes: Mapping[Layer, LayerRecipe]
    unrotated: LayeredModel | None = None  # the original, if `source` is a rotation of it

    def run(self, variant: str, device: torch.device) -> Outputs:
        return self.run_beside((), self.model(variant, device), variant)

    def run_beside(self, others: Sequence[Visitor], model: StreamedModel, variant: str) -> Outputs:
        """Run a variant, in a walk that these other visitors share."""
        overflow = Overflow()

        def form(layer: Layer) -> Form:
            if variant == ORIGINAL:
                return AS_STORED
            return as_served(self.quantized(layer, variant), overflow, model.device)

        forward = Forward(self.batches(model.device), form)
        walk(model, [*others, forward])
        return Outputs([moved(state, "cpu") for _, state in forward.states], overflow.shares())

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
            models |= dict.fromkeys(states.keys() - {SMOOTHED}, self.model(ORIGINAL, device))
        comparison = Comparison(models)
        for number, inputs in enumerate(self.batches(device)):
            comparison.add(inputs, {v: moved(some[number], device) for v, some in states.items()})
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

    def quantized(self, layer: Layer, variant: str, caches: bool = True) -> QuantizedModel:
        """Without `caches`, the KV cache stays unquantized."""
        recipe = self.recipes[layer]
        if not caches:
            recipe = replace(recipe, selection=replace(recipe.selection, caches=()))
        if self.unrotated:  # calibration has seen only the rotated model
            recipe = replace(recipe, unsmoothed_ranges={})
        weights = self._layered(variant).weights[layer.name]
        return recipe.quantized(weights, smoothed=variant == SMOOTHED)

    def model(self, variant: str, device: torch.device) -> StreamedModel:
        return StreamedModel(self._layered(variant), torch.float32, device)

    def _layered(self, variant: str) -> LayeredModel:
        return self.unrotated if self.unrotated and variant != SMOOTHED else self.source

    def batches(self, device: torch.device) -> list[Batch]:
        """One for each sequence."""
        return [
            model_inputs(chunk, [number], device)
            for chunk in self.text.chunks
            for number in range(len(chunk.streams["source"]))
        ]
