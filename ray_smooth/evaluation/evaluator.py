"""Builds the original and its quantized forms in float32, and compares what they predict."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from ray_smooth.checkpoint.weights import Weights
from ray_smooth.corpus.chunks import Corpus
from ray_smooth.errors import SmoothError
from ray_smooth.evaluation.predictions import ORIGINAL, QUANTIZED, SMOOTHED, Comparison
from ray_smooth.evaluation.recipes import LayerRecipe
from ray_smooth.export.served import served_end
from ray_smooth.export.tensors import QuantizedModel
from ray_smooth.plan.site import Layer, Outer, Projection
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
    unrotated: LayeredModel | None = None  # the original, if `source` is a rotation or another form
    ends: LayerRecipe | None = None

    def only(self, layer: Layer) -> Self:
        """For a task that runs this one layer."""
        unrotated = (
            self.unrotated if self.unrotated and layer.name in self.unrotated.weights else None
        )
        unrotated = unrotated and unrotated.only(layer)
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
                heads.enter_context(self.with_ends(["head"], variant, model))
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

    def with_ends(self, kinds: Collection[Outer], variant: str, model: StreamedModel) -> ExitStack:
        """Within this, the model has the variant's head, embedding or towers."""
        if not self.ends or variant not in (QUANTIZED, SMOOTHED):
            return ExitStack()
        weights = self.source.ends.on(model.device)
        quantized = self.ends.quantized(weights, smoothed=variant == SMOOTHED)
        with ExitStack() as stack:
            for projection in self.ends.selection.projections:
                runs = projection.is_end or self.text.most_pictures
                if projection.outer in kinds and runs:
                    module = _module_of(projection, model.model, weights)
                    stack.enter_context(served_end(quantized, projection, module))
            return stack.pop_all()

    def model(self, variant: str, device: torch.device) -> StreamedModel:
        return StreamedModel(self.layered(variant), torch.float32, device)

    def layered(self, variant: str) -> LayeredModel:
        return self.unrotated if self.unrotated and variant != SMOOTHED else self.source


def end_module(projection: Projection, model: Any) -> Any:
    is_head = projection.outer == "head"
    return model.get_output_embeddings() if is_head else model.get_input_embeddings()


def _module_of(projection: Projection, model: Any, weights: Weights) -> Any:
    if projection.is_end:
        return end_module(projection, model)
    # transformers renames a tower's tensors as it loads them, so their values tell which it is.
    stored, leaf = weights.read(projection.tensor).float(), projection.address.rpartition(".")[2]
    for name, module in model.named_modules():
        is_like = name.endswith(f".{leaf}") and f".{projection.layer.index}." in name
        if is_like and not module.weight.is_meta and torch.equal(module.weight, stored):
            return module
    raise SmoothError(
        f"transformers has no module that holds {projection.tensor} as it is stored, so its "
        "quantization cannot be evaluated. Take it out of quant.per_module."
    )


def batches(text: Corpus, device: torch.device) -> list[Batch]:
    """One for each sequence."""
    return [
        model_inputs(chunk, [number], device)
        for chunk in text.chunks
        for number in range(len(chunk.streams["source"]))
    ]
