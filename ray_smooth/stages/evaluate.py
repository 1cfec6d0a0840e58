"""The evaluate stage: compares the original with its quantized forms, unsmoothed and smoothed."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.evaluation.predictions import (
    NOISE,
    ORIGINAL,
    QUANTIZED,
    SMOOTHED,
    VARIANTS,
    NonFinitePredictions,
    is_worse,
)
from ray_smooth.gate.whole_model import CheckResult, WholeModelCheck
from ray_smooth.run.job import Job
from ray_smooth.run.origin import Origin
from ray_smooth.run.output import Output
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.stages.convert import Convert
from ray_smooth.stages.measuring import evaluation_pool
from ray_smooth.stages.tasks import Stage, Task, Workers, run_tasks
from ray_smooth.utils.packed import Packed
from ray_smooth.utils.records import Record, digest, saved_record, write_record

Rival = Callable[[], Record | None]  # runs another job, and returns its figures

_RECORD_KEYS = {"inputs": dict, "tokens": int, **dict.fromkeys(VARIANTS, dict)}


class Evaluate(Stage):
    """`baselines` keeps the unsmoothed models' outputs, for the next runs of a sweep.

    `rival` runs the same job without its rotation, where that is to be compared with.
    """

    name = "evaluate"

    def __init__(
        self,
        job: Job,
        output: Output,
        shards: Convert,
        baselines: dict[str, Any],
        rival: Rival | None = None,
    ) -> None:
        self._job, self._output, self._shards, self._target = job, output, shards, shards.target
        self._baselines, self._rival = baselines, rival
        self._stats = self._target.scales.stats.folder
        self.checked: CheckResult | None = None  # the whole-model check, if it shared the reading

    @property
    def origin(self) -> Origin:
        text, origin = self._job.held_out, self._target.quantized_origin()
        inputs = {**origin.inputs, "evaluate": text and text.digest()}
        if self._job.rotation:
            inputs["baseline"] = "unrotated"
        return Origin(inputs, origin.built_from)

    @cached_property
    def unrotated(self) -> Record | None:
        return self._rival() if self._rival else None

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
        settings = self._job.settings
        vouches = settings.needs_evaluation or (self._job.publishes and self._shards.missing())
        if record is None or (vouches and record["format_version"] == 1):
            return False
        return not settings.evaluate.served or "log_probs" in record

    def needs(self) -> list[Stage]:
        return self._target.for_quantizing()

    def files(self) -> list[Path]:
        return [self._output.evaluation]

    def run(self, workers: Workers) -> None:
        job, text, known = self._job, self._job.held_out, self._baselines
        assert text
        check = whole_model_check(job, self._output) if job.publishes else None
        evaluator = replace(self._target.evaluator(text), check=check)
        keys = {variant: self._key(variant) for variant in (ORIGINAL, QUANTIZED)}
        # The smoothed model goes first, since its task also runs the check and takes longest.
        left = [SMOOTHED, *(variant for variant, key in keys.items() if key not in known)]
        tasks = [Task(f"evaluate {variant}", evaluator.run, (variant,)) for variant in left]
        pool = evaluation_pool(job)
        ran = run_tasks(workers, tasks, pool, label="evaluate", unit="models")
        smoothed = ran[f"evaluate {SMOOTHED}"]
        self.checked = smoothed.checked
        known |= {keys[variant]: ran[f"evaluate {variant}"].states for variant in left[1:]}
        states = {variant: known[key] for variant, key in keys.items()} | {
            SMOOTHED: smoothed.states
        }

        record = self.origin.record() | {"tokens": text.tokens, "text": text.origin}
        if smoothed.overflow:
            record["overflow"] = smoothed.overflow
        arguments = states, job.texts.answers(), job.settings.evaluate.served
        compare = Task("compare predictions", evaluator.compare, arguments)
        try:
            workers.run([compare], pool, lambda _, figures: record.update(figures))
        except NonFinitePredictions:
            job.weights.require_all_finite()  # a damaged weight is the likelier cause
            raise
        write_record(self._output.evaluation, record | {"digest": text.digest()})

    def enforce(self) -> None:
        if not self._job.settings.evaluate.sensitivity:  # which a failed job needs most
            self.require_limits()

    def require_limits(self, advice: str = "") -> None:
        """Raise if the figures break `evaluate.max_kl` or `evaluate.require_gain`."""
        options, record = self._job.settings.evaluate, self.record()
        assert record
        if self.checked and self.checked.failure():  # the gate and the check will name the cause
            return
        kl, unsmoothed = record[SMOOTHED]["kl"], record[QUANTIZED]["kl"]
        is_own = self._job.chooses_scales and not self._target.scales.is_edited
        without = "smoothing or rotation" if self._job.rotation else "smoothing"
        if options.max_kl and kl > options.max_kl:
            cause = f"above evaluate.max_kl={options.max_kl:g}"
            cure = "Choose a scheme with more bits, or raise that limit."
        elif options.require_gain and self.unrotated and is_worse(record, self.unrotated):
            cause = f"against {self.unrotated[SMOOTHED]['kl']:.4g} with rotate=false"
            cure = "Remove rotate=true. evaluate.require_gain=false would publish it as it is."
        elif (options.require_gain is True and kl > NOISE * unsmoothed) or (
            options.require_gain and is_own and is_worse(record)
        ):
            cause = f"against {unsmoothed:.4g} without {without}"
            cure = (
                "Calibrate on text more like the held-out one. evaluate.require_gain=false would "
                "publish it as it is."
            )
        else:
            return
        raise SmoothError(
            f"The quantized smoothed model's KL divergence is {kl:.4g}, {cause}, so this run "
            f"published no checkpoint. {self._output.evaluation} has the figures.{advice} {cure}"
        )

    def _key(self, variant: str) -> str:
        """Equal for two runs in which an unsmoothed variant gives the same outputs."""
        job, chosen = self._job, self._target.selection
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
        source=job.layered,
        layers=job.layout.layers,
        base=job.base,
        head=job.generates,
        text=job.check_text,
        folds=Packed(SavedFolds.open(output.scales, job.sites).by_layer(job.layout.layers)),
        unrotated=job.layered_unrotated,
    )
