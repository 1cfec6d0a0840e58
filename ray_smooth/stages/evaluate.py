"""Compares the original model with its quantized forms, unsmoothed and smoothed, in float32."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.corpus.chunks import INPUT_NAMES, Corpus
from ray_smooth.errors import SmoothError
from ray_smooth.export.selection import Selection
from ray_smooth.export.tensors import QuantizedModel, static_ranges
from ray_smooth.modeling.loading import generator_auto, load_config
from ray_smooth.modeling.streamed import State, StreamedModel
from ray_smooth.plan import sizes
from ray_smooth.plan.site import Layer, Site
from ray_smooth.quality.simulate import ActivationRounding
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output, saved_inputs
from ray_smooth.search.results import load_folds
from ray_smooth.stages.search import Search
from ray_smooth.stages.tasks import Pool, Stage, Task, Workers, run_tasks
from ray_smooth.utils.records import digest, read_record, write_record

VARIANTS = ORIGINAL, QUANTIZED, SMOOTHED = "original", "quantized", "smoothed"


class Evaluate(Stage):
    """`baselines` keeps the unsmoothed models' outputs, for the next runs of a sweep."""

    name = "evaluate"

    def __init__(self, job: Job, output: Output, scales: Search, baselines: dict[str, Any]) -> None:
        self._job, self._output, self._scales, self._baselines = job, output, scales, baselines

    @property
    def inputs(self) -> dict[str, Any]:
        text = self._job.held_out
        return self._scales.quantized_inputs | {"evaluate": text and text.digest()}

    def is_wanted(self) -> bool:
        return self._job.held_out is not None

    def is_goal(self) -> bool:
        return self.is_wanted()

    def is_saved(self) -> bool:
        return saved_inputs(self._output.evaluation) == self.inputs

    def needs(self) -> list[Stage]:
        static = self._job.selection.static_taps
        return [self._scales, self._scales.stats] if static else [self._scales]

    def run(self, workers: Workers) -> None:
        job, text, known = self._job, self._job.held_out, self._baselines
        assert text
        layers, base = job.layout.layers, job.layout.base.removesuffix(".")
        stats = self._scales.stats.folder
        evaluator = Evaluator(
            job.weights, layers, base, text, job.selection, job.sites, self._output.scales, stats
        )
        pool = Pool(job.settings.cluster.searchers, job.depth, job.worker_memory, gpu=True)
        # A pool of its own only where the workers' share would not do.
        if (memory := sizes.evaluator_memory(layers, job.shapes)) > max(pool.memory, 2**31):
            pool = Pool(pool.wanted, len(VARIANTS), sizes.LIBRARIES + memory, gpu=True)
        keys = {variant: evaluator.key(variant) for variant in VARIANTS}
        tasks = [
            Task(f"evaluate {v}", Evaluator.run, (v,)) for v in VARIANTS if keys[v] not in known
        ]
        ran = run_tasks(workers, evaluator, tasks, pool, label="evaluate", unit="models")
        states = {v: ran.get(f"evaluate {v}") or known[keys[v]] for v in VARIANTS}
        known |= {keys[variant]: states[variant] for variant in (ORIGINAL, QUANTIZED)}
        record = {"inputs": self.inputs, "tokens": text.tokens, "text": text.origin}
        compare = Task("compare predictions", Evaluator.compare, (states,))
        workers.run(evaluator, [compare], pool, lambda _, figures: record.update(figures))
        write_record(self._output.evaluation, record | {"digest": text.digest()})

    def enforce(self) -> None:
        limit, path = self._job.settings.evaluate.max_kl, self._output.evaluation
        if limit and (kl := read_record(path)[SMOOTHED]["kl"]) > limit:
            raise SmoothError(
                f"The quantized smoothed model's KL divergence is {kl:.4g}, above "
                f"evaluate.max_kl={limit:g}, so this run published no checkpoint. "
                f"{path} has the figures."
            )


@dataclass(frozen=True)
class Evaluator:
    source: Weights
    layers: Sequence[Layer]
    base: str
    text: Corpus
    selection: Selection
    sites: Sequence[Site]
    scales: Path
    stats: Path

    def key(self, variant: str) -> str:
        """Equal for two evaluations in which an unsmoothed variant gives the same result."""
        inputs = [variant, self.source.shards.stamp(), self.text.digest()]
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
        weights = QuantizedModel(self.source, self.selection, folds, ranges)
        rounding, exact = ActivationRounding(self.selection, ranges), variant == ORIGINAL
        model, batches = self._model(device), self._batches(device)
        states: list[State] = [{} for _ in batches]
        for layer in self.layers:
            tensors = self.source.read_layer(layer.name)
            if not exact:
                tensors = {n: weights.served(n, x.to(device)) for n, x in tensors.items()}
            with (
                model.loaded(layer, tensors),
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

    def _model(self, device: torch.device) -> StreamedModel:
        auto = generator_auto(load_config(self.source.folder, self.source.trusted))
        return StreamedModel(self.source, self.layers, self.base, auto, torch.float32, device)

    def _batches(self, device: torch.device) -> list[dict[str, Tensor]]:
        return [
            {
                INPUT_NAMES[stream]: torch.tensor(ids, dtype=torch.long, device=device)[None]
                for stream, ids in zip(chunk.streams, sequence, strict=True)
            }
            for chunk in self.text.chunks
            for sequence in zip(*chunk.streams.values(), strict=True)
        ]
