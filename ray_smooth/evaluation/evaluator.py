"""Builds the original and its quantized forms in float32, and compares what they predict."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from ray_smooth.corpus.chunks import Corpus
from ray_smooth.evaluation.predictions import ORIGINAL, SMOOTHED, Comparison
from ray_smooth.evaluation.recipes import LayerRecipe
from ray_smooth.export.served import served_end
from ray_smooth.export.tensors import QuantizedModel
from ray_smooth.plan.site import Layer, Outer
from ray_smooth.streaming.layered import LayeredModel
from ray_smooth.streaming.model import AS_STORED, StreamedModel
from ray_smooth.streaming.states import Batch, State, model_inputs, moved
from ray_smooth.streaming.walk import Forward, LoadedLayer, walk


@dataclass(frozen=True)
class Evaluator:
    """It works from the source, the scales and the levels, and needs no written checkpoint."""

    source: LayeredModel
    text: Corpus
    recipes: Mapping[Layer, LayerRecipe]
    unrotated: LayeredModel | None = None  # the original, if `source` is a rotation of it
    ends: LayerRecipe | None = None

    def only(self, layer: Layer) -> Self:
        """For a task that runs this one layer."""
        unrotated = self.unrotated and self.unrotated.only(layer)
        recipes = {layer: self.recipes[layer]} if self.recipes else {}
        return replace(self, source=self.source.only(layer), recipes=recipes, unrotated=unrotated)

    def run_original(self, device: torch.device) -> list[State]:
        """The last layer's output for each sequence, from a walk in this process."""
        forward = Forward(batches(self.text, device), lambda _: AS_STORED)
        walk(self.model(ORIGINAL, device), [forward])
        return [moved(state, "cpu") for _, state in forward.states]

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
        if self.ends:
            models = {variant: model.twin() for variant, model in models.items()}
        comparison = Comparison(models)
        with ExitStack() as heads:
            for variant, model in models.items():
                heads.enter_context(self.with_end("head", variant, model))
            for number, inputs in enumerate(batches(self.text, device)):
                comparison.add(inputs, {v: moved(own[number], device) for v, own in states.items()})
        figures = comparison.figures()
        if answers:
            figures["assistant"] = comparison.figures_of(answers)
        if by_token:
            figures["log_probs"] = {v: comparison.log_probs(v) for v in (ORIGINAL, SMOOTHED)}
        return figures

    def quantized(self, layer: LoadedLayer, variant: str, caches: bool = True) -> QuantizedModel:
        """Without `caches`, the KV cache stays unquantized."""
        recipe = self.recipes[layer.layer]
        if not caches:
            recipe = replace(recipe, selection=replace(recipe.selection, caches=()))
        if self.unrotated:  # calibration has seen only the rotated model
            recipe = replace(recipe, unsmoothed_ranges={})
        return recipe.quantized(layer.tensors.weights, smoothed=variant == SMOOTHED)

    def with_end(
        self, kind: Outer, variant: str, model: StreamedModel
    ) -> AbstractContextManager[None]:
        """Within this, the model has the variant's head or embedding."""
        for projection in self.ends.selection.projections if self.ends else ():
            if self.ends and projection.outer == kind and variant != ORIGINAL:
                weights, inner = self.source.ends.on(model.device), model.model
                module = (
                    inner.get_output_embeddings if kind == "head" else inner.get_input_embeddings
                )
                quantized = self.ends.quantized(weights, smoothed=variant == SMOOTHED)
                return served_end(quantized, projection, module())
        return nullcontext()

    def model(self, variant: str, device: torch.device) -> StreamedModel:
        return StreamedModel(self.layered(variant), torch.float32, device)

    def layered(self, variant: str) -> LayeredModel:
        return self.unrotated if self.unrotated and variant != SMOOTHED else self.source


def batches(text: Corpus, device: torch.device) -> list[Batch]:
    """One for each sequence."""
    return [
        model_inputs(chunk, [number], device)
        for chunk in text.chunks
        for number in range(len(chunk.streams["source"]))
    ]
