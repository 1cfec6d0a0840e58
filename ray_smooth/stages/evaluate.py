"""The evaluate stage: compares the original with its quantized forms, unsmoothed and smoothed."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.evaluation.evaluator import Evaluator
from ray_smooth.evaluation.layerwise import Outputs, Run
from ray_smooth.evaluation.predictions import (
    FP8,
    NOISE,
    ORIGINAL,
    QUANTIZED,
    SMOOTHED,
    EvaluationRecord,
    NonFinitePredictions,
    is_worse,
)
from ray_smooth.export.selection import Selection, plain_fp8
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.saved import Origin, Saved
from ray_smooth.stages.convert import Convert
from ray_smooth.stages.measuring import evaluation_pool, running
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Task, Workers
from ray_smooth.stages.walking import Part, WalkingStage
from ray_smooth.streaming.states import State
from ray_smooth.utils.records import Record, digest

Twin = Callable[[], Record | None]  # runs another job, and returns its figures


class Evaluate(WalkingStage):
    """`baselines` keeps the unsmoothed models' outputs, for the next runs of a sweep.

    `twin` runs the same job without its rotation, where that is to be compared with.
    """

    name = "evaluate"
    saved: Saved[EvaluationRecord]

    def __init__(
        self,
        job: Job,
        output: Output,
        shards: Convert,
        baselines: dict[str, Any],
        twin: Twin | None = None,
    ) -> None:
        self._job, self._output, self._shards, self._target = job, output, shards, shards.target
        self.baselines, self._twin = baselines, twin
        self._stats = self._target.scales.stats.folder
        self.saved = Saved(output.evaluation, EvaluationRecord, self._origin)

    def _origin(self) -> Origin:
        text = self._job.held_out
        baseline = {"baseline": "unrotated"} if self._job.rotation else {}
        return self._target.quantized_origin().plus(
            {"evaluate": text and text.digest(), **baseline}
        )

    @cached_property
    def unrotated(self) -> Record | None:
        return self._twin() if self._twin else None

    def figures(self) -> Record | None:
        """The saved ones, if they are this run's."""
        record = self.saved.load()
        return record.figures() if record else None

    def is_wanted(self) -> bool:
        return self._job.held_out is not None

    def is_saved(self) -> bool:
        record, settings = self.saved.load(), self._job.settings
        vouches = settings.needs_evaluation or (self._job.publishes and self._shards.missing())
        if record is None or (vouches and not record.knows_scales):
            return False
        return not settings.evaluate.served or record.log_probs is not None

    def needs(self) -> list[Stage]:
        return self._target.for_quantizing()

    def part(self, workers: Workers, earlier: Sequence[Part]) -> Part:
        job, text, known = self._job, self._job.held_out, self.baselines
        assert text
        evaluator, fp8 = self._target.evaluator(text), plain_fp8(job.layout, job.settings.quant)
        keys = {ORIGINAL: self.original_key}
        keys |= {QUANTIZED: self._key(self._target.selection), FP8: self._key(fp8)}
        left = {key: variant for variant, key in reversed(keys.items()) if key not in known}
        runs = {v: Run(evaluator, v) for v in (ORIGINAL, QUANTIZED) if v in left.values()}
        if FP8 in left.values():
            runs[FP8] = Run(self._target.evaluator(text, fp8), QUANTIZED)
        runs[SMOOTHED] = Run(evaluator, SMOOTHED)

        def conclude(ran: Mapping[str, Outputs]) -> None:
            known.update({key: ran[variant].states for key, variant in left.items()})
            states = {variant: known[key] for variant, key in keys.items()}
            record = {"tokens": text.text_tokens, "text": text.origin, "digest": text.digest()}
            if overflow := ran[SMOOTHED].overflow:
                record["overflow"] = overflow
            states[SMOOTHED] = ran[SMOOTHED].states
            self.saved.save(record | self._compare(workers, evaluator, states))

        inputs = self._origin().record() | {"runs": list(runs), "device": workers.device}
        return running(self.name, job, self._output.journal(self.name, inputs), runs, conclude)

    def _compare(
        self, workers: Workers, evaluator: Evaluator, states: Mapping[str, list[State]]
    ) -> Record:
        job, figures = self._job, {}
        arguments = states, job.texts.answers(), job.settings.evaluate.served
        compare = Task("compare predictions", evaluator.compare, arguments)
        try:
            workers.run([compare], evaluation_pool(job), lambda _, found: figures.update(found))
        except NonFinitePredictions:
            job.weights.require_all_finite()  # a damaged weight is the likelier cause
            raise
        return figures

    def enforce(self) -> None:
        if not self._job.settings.evaluate.sensitivity:  # which a failed job needs most
            self.require_limits()

    def require_limits(self, advice: str = "") -> None:
        """Raise if the figures break `evaluate.max_kl` or `evaluate.require_gain`."""
        options, record = self._job.settings.evaluate, self.figures()
        assert record
        kl, unsmoothed = record[SMOOTHED]["kl"], record[QUANTIZED]["kl"]
        is_own = self._job.chooses_scales and not self._target.scales.is_edited
        without = "smoothing or rotation" if self._job.rotation else "smoothing"
        if options.max_kl and kl > options.max_kl:
            cause = f"above evaluate.max_kl={options.max_kl:g}"
            is_sized = self._job.settings.quant.max_size is not None
            more = "a larger quant.max_size" if is_sized else "a scheme with more bits"
            cure = f"Choose {more}, or raise evaluate.max_kl."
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
        self._shards.discard()
        raise SmoothError(
            f"The quantized smoothed model's KL divergence is {kl:.4g}, {cause}, so this run "
            f"published no checkpoint. {self._output.evaluation} has the figures.{advice} {cure}"
        )

    @property
    def original_key(self) -> str:
        """Under which `baselines` has the original's outputs."""
        job = self._job
        assert job.held_out
        return digest([job.weights.shards.stamp(), job.weights_digest, job.held_out.digest()])

    def _key(self, chosen: Selection) -> str:
        """Equal for two runs whose unsmoothed models give the same outputs."""
        inputs = [f"{module} {scheme}" for module, scheme in chosen.schemes.items()]
        stats = str(self._stats) if chosen.static_taps else ""
        return digest([self.original_key, *inputs, len(chosen.caches), stats, *sorted(chosen.kept)])
