"""Compares the original model with its quantized forms, unsmoothed and smoothed, in float32."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.reader import Checkpoint
from ray_smooth.corpus.chunks import INPUT_NAMES, Corpus
from ray_smooth.engines.streamed import State, Streamed
from ray_smooth.errors import SmoothError
from ray_smooth.export.selection import Selection
from ray_smooth.export.tensors import Quantized, static_ranges
from ray_smooth.hf import generator_auto, load_config
from ray_smooth.job import Job
from ray_smooth.plan.site import Layer, Site
from ray_smooth.quality.simulate import Rounding
from ray_smooth.search.results import load_folds
from ray_smooth.storage import digest

VARIANTS = ORIGINAL, QUANTIZED, SMOOTHED = "original", "quantized", "smoothed"


@dataclass(frozen=True)
class Evaluation:
    source: Checkpoint
    layers: Sequence[Layer]
    base: str
    text: Corpus
    selection: Selection
    sites: Sequence[Site]
    scales: Path
    stats: Path

    @classmethod
    def of(cls, job: Job, scales: Path, stats: Path) -> Self:
        assert job.held_out
        layers, base = job.layout.layers, job.layout.base.removesuffix(".")
        return cls(
            job.checkpoint, layers, base, job.held_out, job.selection, job.sites, scales, stats
        )

    def key(self, variant: str) -> str:
        """Equal for two evaluations in which an unsmoothed variant gives the same result."""
        inputs = [variant, self.source.stamp(), self.text.digest()]
        if variant != ORIGINAL:
            chosen = self.selection
            inputs += [repr(chosen.scheme), *(p.module for p in chosen.ignored)]
            inputs += [str(len(chosen.caches)), str(self.stats) if chosen.static_taps else ""]
        return digest(inputs)

    @torch.no_grad()
    def run(self, variant: str, device: torch.device) -> list[State]:
        """What the last layer gives for each sequence."""
        folds = load_folds(self.scales, self.sites) if variant == SMOOTHED else Folds()
        ranges = static_ranges(self.selection, self.stats, folds)
        weights = Quantized(self.source, self.selection, folds, ranges)
        rounding, exact = Rounding(self.selection, ranges), variant == ORIGINAL
        read = self.source.read if exact else lambda name: weights.restored(name, device)
        model, batches = self._model(device), self._batches(device)
        states: list[State] = [{} for _ in batches]
        for layer in self.layers:
            with (
                model.loaded(layer, read),
                nullcontext() if exact else rounding.attach(model.modules.get, layer),
            ):
                for inputs, state in zip(batches, states, strict=True):
                    model.advance(layer, inputs, state)
        return tree_map_only(Tensor, Tensor.cpu, states)

    @torch.no_grad()
    def compare(
        self, states: Mapping[str, list[State]], device: torch.device
    ) -> dict[str, dict[str, float]]:
        model = self._model(device)
        sums = {variant: torch.zeros(3, dtype=torch.float64, device=device) for variant in VARIANTS}
        positions = predicted = 0
        for number, inputs in enumerate(self._batches(device)):
            next_T = inputs.get("decoder_input_ids", inputs["input_ids"])[0, 1:]
            positions, predicted = positions + len(next_T) + 1, predicted + len(next_T)
            for variant in VARIANTS:
                state = tree_map_only(Tensor, lambda x: x.to(device), states[variant][number])
                log_TV = model.finish(inputs, state).logits[0].log_softmax(-1)
                if variant == ORIGINAL:
                    expected_TV, chance_TV, best_T = log_TV, log_TV.exp(), log_TV.argmax(-1)
                sums[variant] += torch.stack(
                    [
                        (expected_TV - log_TV).mul_(chance_TV).sum(-1).sum(),
                        -log_TV[:-1].gather(1, next_T[:, None]).sum(),
                        (log_TV.argmax(-1) == best_T).sum(),
                    ]
                )
        found = {}
        for variant, total in sums.items():
            kl, surprise, same = total.tolist()
            if not math.isfinite(kl + surprise):
                raise SmoothError(f"The {variant} model's predictions are not finite.")
            perplexity = math.exp(min(surprise / predicted, 700))
            found[variant] = {
                "kl": kl / positions,
                "perplexity": perplexity,
                "top1": same / positions,
            }
        return found

    def _model(self, device: torch.device) -> Streamed:
        auto = generator_auto(load_config(self.source.folder, self.source.trusted))
        return Streamed(self.source, self.layers, self.base, auto, torch.float32, device)

    def _batches(self, device: torch.device) -> list[dict[str, Tensor]]:
        return [
            {
                INPUT_NAMES[stream]: torch.tensor(ids, dtype=torch.long, device=device)[None]
                for stream, ids in zip(chunk.streams, sequence, strict=True)
            }
            for chunk in self.text.chunks
            for sequence in zip(*chunk.streams.values(), strict=True)
        ]
