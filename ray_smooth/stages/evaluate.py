"""The evaluate stage: compares the original with its quantized forms, unsmoothed and smoothed."""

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
from ray_smooth.export.levels import LevelReader
from ray_smooth.export.selection import Selection
from ray_smooth.export.tensors import QuantizedModel, static_ranges
from ray_smooth.modeling.streamed import State, StreamedModel
from ray_smooth.plan import sizes
from ray_smooth.plan.site import Layer, Site, sites_by_layer
from ray_smooth.quality.predictions import (
    ORIGINAL,
    QUANTIZED,
    SMOOTHED,
    VARIANTS,
    Comparison,
    NonFinitePredictions,
    is_worse,
)
from ray_smooth.quality.simulate import ActivationRounding
from ray_smooth.quality.whole_model import CheckResult, WholeModelCheck
from ray_smooth.run.job import Job
from ray_smooth.run.origin import Origin
from ray_smooth.run.output import Output
from ray_smooth.search.results import load_folds
from ray_smooth.stages.round import Round
from ray_smooth.stages.tasks import Pool, Stage, Task, Workers, run_tasks
from ray_smooth.utils.packed import Packed
from ray_smooth.utils.records import Record, digest, saved_record, write_record

_RECORD_KEYS = {"inputs": dict, "tokens": int, **dict.fromkeys(VARIANTS, dict)}


class Evaluate(Stage):
    """`baselines` keeps the unsmoothed models' outputs, for the next runs of a sweep."""

    name = "evaluate"

    def __init__(self, job: Job, output: Output, levels: Round, baselines: dict[str, Any]) -> None:
        self._job, self._output, self._levels, self._baselines = job, output, levels, baselines
        self._stats = levels.scales.stats.folder
        self.checked: CheckResult | None = None  # the whole-model check, if it shared the reading

    @property
    def origin(self) -> Origin:
        text, origin = self._job.held_out, self._levels.quantized_origin()
        return Origin({**origin.inputs, "evaluate": text and text.digest()}, origin.built_from)

    def record(self) -> Record | None:
        """The saved evaluation, if it is this run's."""
        record = saved_record(self._output.evaluation, _RECORD_KEYS)
        return (
            record if record and self.origin.is_that_of(record, self._job, self._output) else None
        )

    def is_wanted(self) -> bool:
        return self._job.held_out is not None

    def is_goal(self) -> bool:
        return self.is_wanted()

    def is_saved(self) -> bool:
        record = self.record()
        # Format 1 did not record its scales, so its figures cannot vouch for the present ones.
        options = self._job.settings.evaluate
        if record is None or (options.requirement and record["format_version"] == 1):
            return False
        return not options.served or "log_probs" in record

    def needs(self) -> list[Stage]:
        return self._levels.for_quantizing()

    def files(self) -> list[Path]:
        return [self._output.evaluation]

    def run(self, workers: Workers) -> None:
        job, text, known = self._job, self._job.held_out, self._baselines
        assert text
        evaluator = Evaluator(
            source=job.weights,
            layers=job.layout.layers,
            base=job.base,
            text=text,
            selection=job.selection,
            sites=job.sites,
            scales=self._output.scales,
            stats=self._stats,
            levels=self._levels.folder,
            check=whole_model_check(job, self._output) if job.publishes else None,
            unrotated=job.unrotated,
        )
        keys = {variant: self._key(variant) for variant in (ORIGINAL, QUANTIZED)}
        # The smoothed model goes first, since its task also runs the check and takes longest.
        left = [SMOOTHED, *(variant for variant, key in keys.items() if key not in known)]
        tasks = [Task(f"evaluate {variant}", evaluator.run, (variant,)) for variant in left]
        pool = evaluation_pool(job)
        ran = run_tasks(workers, tasks, pool, label="evaluate", unit="models")
        smoothed, self.checked = ran[f"evaluate {SMOOTHED}"]
        known |= {keys[variant]: ran[f"evaluate {variant}"][0] for variant in left[1:]}
        states = {variant: known[key] for variant, key in keys.items()} | {SMOOTHED: smoothed}

        record = self.origin.record() | {"tokens": text.tokens, "text": text.origin}
        compare = Task(
            "compare predictions", evaluator.compare, (states, job.settings.evaluate.served)
        )
        try:
            workers.run([compare], pool, lambda _, figures: record.update(figures))
        except NonFinitePredictions:
            job.weights.require_all_finite()  # a damaged weight is the likelier cause
            raise
        write_record(self._output.evaluation, record | {"digest": text.digest()})

    def enforce(self) -> None:
        options, record = self._job.settings.evaluate, self.record()
        assert record
        kl, unsmoothed = record[SMOOTHED]["kl"], record[QUANTIZED]["kl"]
        if options.max_kl and kl > options.max_kl:
            cause = f"above evaluate.max_kl={options.max_kl:g}"
        elif options.require_gain and is_worse(record):
            cause = f"against {unsmoothed:.4g} without smoothing, and evaluate.require_gain is set"
        else:
            return
        raise SmoothError(
            f"The quantized smoothed model's KL divergence is {kl:.4g}, {cause}, so this run "
            f"published no checkpoint. {self._output.evaluation} has the figures."
        )

    def _key(self, variant: str) -> str:
        """Equal for two runs in which an unsmoothed variant gives the same outputs."""
        job, chosen = self._job, self._job.selection
        assert job.held_out
        inputs = [variant, job.weights.shards.stamp(), job.weights_digest, job.held_out.digest()]
        if variant != ORIGINAL:
            inputs += [f"{module} {scheme}" for module, scheme in chosen.schemes.items()]
            stats = str(self._stats) if chosen.static_taps else ""
            inputs += [str(len(chosen.caches)), stats, *sorted(chosen.kept)]
        return digest(inputs)


def whole_model_check(job: Job, output: Output) -> WholeModelCheck:
    assert job.check_text
    return WholeModelCheck(
        source=job.weights,
        layers=job.layout.layers,
        base=job.base,
        head=job.generates,
        text=job.check_text,
        sites=Packed(sites_by_layer(job.sites)),
        scales=output.scales,
        unrotated=job.unrotated,
    )


def evaluation_pool(job: Job) -> Pool:
    """The search's workers, unless they have too little memory to hold a whole layer."""
    wanted = job.settings.cluster.searchers
    if job.evaluator_memory <= max(job.worker_memory, 2**31):
        return Pool(wanted, job.depth, job.worker_memory, gpu=True)
    return Pool(wanted, len(VARIANTS), sizes.LIBRARIES + job.evaluator_memory, gpu=True)


@dataclass(frozen=True)
class Evaluator:
    """Runs the variants in float32, one layer at a time, from the source and the scales."""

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
    def run(self, variant: str, device: torch.device) -> tuple[list[State], CheckResult | None]:
        """What the last layer gives for each sequence, and the result of any check."""
        folds = load_folds(self.scales, self.sites) if variant == SMOOTHED else Folds()
        ranges = static_ranges(self.selection, self.stats, folds)
        levels = LevelReader.open(self.levels) if self.levels and variant == SMOOTHED else None
        quantized = QuantizedModel(self.source, self.selection, folds, ranges, levels)
        rounding, exact = ActivationRounding(self.selection, ranges), variant == ORIGINAL
        model, batches = (
            self._model(device, self.unrotated if exact else None),
            self._batches(device),
        )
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
            return tree_map_only(Tensor, Tensor.cpu, states), passes.result() if passes else None

    @torch.no_grad()
    def compare(
        self, states: Mapping[str, list[State]], by_token: bool, device: torch.device
    ) -> dict[str, Any]:
        """Each variant's figures. `by_token` adds what a server's predictions are compared with."""
        model = self._model(device)
        original = self._model(device, self.unrotated) if self.unrotated else model
        comparison = Comparison(model, original)
        for number, inputs in enumerate(self._batches(device)):
            own = {variant: some[number] for variant, some in states.items()}
            comparison.add(inputs, tree_map_only(Tensor, lambda x: x.to(device), own))
        figures: dict[str, Any] = comparison.figures()
        if by_token:
            figures["log_probs"] = {v: comparison.log_probs(v) for v in (ORIGINAL, SMOOTHED)}
        return figures

    def _model(self, device: torch.device, weights: Weights | None = None) -> StreamedModel:
        weights = weights or self.source
        return StreamedModel(weights, self.layers, self.base, torch.float32, device, head=True)

    def _batches(self, device: torch.device) -> list[dict[str, Tensor]]:
        return [
            {
                INPUT_NAMES[stream]: torch.tensor(ids, dtype=torch.long, device=device)[None]
                for stream, ids in zip(chunk.streams, sequence, strict=True)
            }
            for chunk in self.text.chunks
            for sequence in zip(*chunk.streams.values(), strict=True)
        ]
