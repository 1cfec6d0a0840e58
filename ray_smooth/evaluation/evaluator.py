"""Runs the original and its quantized forms on text, in float32 and one layer at a time."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ray_smooth.checkpoint.layered import LayeredWeights
from ray_smooth.corpus.chunks import INPUT_NAMES, Corpus
from ray_smooth.evaluation.predictions import ORIGINAL, SMOOTHED, Comparison
from ray_smooth.evaluation.recipes import LayerRecipe
from ray_smooth.export.served import Overflow, loaded_quantized
from ray_smooth.export.tensors import QuantizedModel
from ray_smooth.gate.whole_model import CheckResult, WholeModelCheck
from ray_smooth.plan.site import Layer
from ray_smooth.streaming.model import State, StreamedModel


@dataclass(frozen=True)
class Outputs:
    """What one variant made of the text."""

    states: list[State]  # the last layer's output for each sequence
    checked: CheckResult | None
    overflow: dict[str, Any] | None


@dataclass(frozen=True)
class Evaluator:
    """It works from the source, the scales and the levels, and needs no written checkpoint."""

    source: LayeredWeights
    layers: Sequence[Layer]
    base: str
    text: Corpus
    recipes: Mapping[Layer, LayerRecipe]
    check: WholeModelCheck | None = None  # it goes through the layers with the smoothed variant
    unrotated: LayeredWeights | None = None  # the original, if `source` is a rotation of it

    @torch.no_grad()
    def run(self, variant: str, device: torch.device) -> Outputs:
        model, batches = self.model(variant, device), self.batches(device)
        states: list[State] = [{} for _ in batches]
        check, overflow = self.check if variant == SMOOTHED else None, Overflow()
        with check.passes(model) if check else nullcontext() as passes:
            for layer in self.layers:
                tensors = model.read(layer)
                if passes:
                    passes.run_layer(layer, tensors)
                with ExitStack() as stack:
                    if variant == ORIGINAL:
                        stack.enter_context(model.loaded(layer, tensors))
                    else:
                        own = self.quantized(layer, variant)
                        stack.enter_context(loaded_quantized(model, layer, tensors, own, overflow))
                    del tensors
                    for inputs, state in zip(batches, states, strict=True):
                        model.advance(layer, inputs, state)
            checked = passes.result() if passes else None
        return Outputs(tree_map_only(Tensor, Tensor.cpu, states), checked, overflow.shares())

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

    def quantized(self, layer: Layer, variant: str, caches: bool = True) -> QuantizedModel:
        """Without `caches`, the KV cache stays unquantized."""
        recipe = self.recipes[layer]
        if not caches:
            recipe = replace(recipe, selection=replace(recipe.selection, caches=()))
        if self.unrotated:  # calibration has seen only the rotated model
            recipe = replace(recipe, unsmoothed_ranges={})
        weights = self._weights(variant).layers[layer.name]
        return recipe.quantized(weights, smoothed=variant == SMOOTHED)

    def model(self, variant: str, device: torch.device) -> StreamedModel:
        weights = self._weights(variant)
        return StreamedModel(weights, self.layers, self.base, torch.float32, device, head=True)

    def _weights(self, variant: str) -> LayeredWeights:
        return self.unrotated if self.unrotated and variant != SMOOTHED else self.source

    def batches(self, device: torch.device) -> list[dict[str, Tensor]]:
        return [
            {
                INPUT_NAMES[stream]: torch.tensor(ids, dtype=torch.long, device=device)[None]
                for stream, ids in zip(chunk.streams, sequence, strict=True)
            }
            for chunk in self.text.chunks
            for sequence in zip(*chunk.streams.values(), strict=True)
        ]
