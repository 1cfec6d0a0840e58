"""The target stage: gives the most harmful modules more bits, until `quant.target_kl` holds."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ray_smooth.corpus.chunks import Corpus
from ray_smooth.errors import SmoothError
from ray_smooth.evaluation.evaluator import Evaluator
from ray_smooth.evaluation.predictions import ORIGINAL, SMOOTHED, EvaluationRecord
from ray_smooth.evaluation.recipes import layer_recipes
from ray_smooth.export import raising
from ray_smooth.export.raising import Raise
from ray_smooth.export.selection import Selection
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.saved import Origin, Saved
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.stages.measuring import evaluation_pool, unit_losses
from ray_smooth.stages.round import Round
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Task, Workers, run_tasks
from ray_smooth.utils.records import Record, StageRecord, digest, saved_record

log = logging.getLogger(__name__)

_TEXT = "the target's held-out text"  # among the inputs
_WIDEST_MARGIN = 1.15  # a few sequences give an interval too wide to aim by


class TargetRecord(StageRecord):
    raised: dict[str, str | None]
    chosen_kl: float
    first_kl: float
    confirmed: bool


class Target(Stage):
    """It also says how the final model is quantized, even where there is no target."""

    name = "target"
    saved: Saved[TargetRecord]

    def __init__(self, job: Job, output: Output, levels: Round) -> None:
        self._job, self._output, self._levels = job, output, levels
        self.scales, self.levels_folder = levels.scales, levels.folder
        self._kl = job.settings.quant.target_kl
        self.saved = Saved(output.target, TargetRecord, self._origin)

    @property
    def selection(self) -> Selection:
        """Each module's scheme. With a target, it is final once this stage is saved."""
        job, record = self._job, self.saved.load()
        if not record:
            return job.selection
        return raising.apply(job.selection, job.settings.quant, record.raised)

    def quantized_origin(self) -> Origin:
        """All that the quantized smoothed model depends on."""
        if not self._kl:
            return self._origin()
        record = self.saved.load()
        return self._origin().plus({}, raised=digest(record.raised) if record else None)

    def keeping(self, saved: Mapping[str, Any]) -> list[str]:
        """The settings that a result of these inputs was made with, as far as they can be told."""
        found, ours = self._levels.keeping(saved), self._origin().inputs.get(_TEXT)
        if ours and saved.get(_TEXT, ours) != ours:
            figures = saved_record(self._output.evaluation, EvaluationRecord)
            samples = len(figures.sequences or ()) if figures else 0
            if samples not in (0, self._job.settings.evaluate.samples):
                found.append(f"evaluate.samples={samples}")
        return found

    def for_quantizing(self) -> list[Stage]:
        """The stages whose results the quantized smoothed model is made from."""
        return [*self.needs(), *([self] if self.is_wanted() else [])]

    def evaluator(self, text: Corpus, selection: Selection | None = None) -> Evaluator:
        """For the run's own selection, unless another is given."""
        job, layers = self._job, self._job.layout.layers
        folds, stats = SavedFolds.open(self._output.scales, job.sites), self.scales.stats.folder
        recipes = layer_recipes(
            layers, selection or self.selection, folds, stats, self.levels_folder
        )
        return Evaluator(job.layered, text, recipes, job.layered_unrotated)

    def _origin(self) -> Origin:
        origin, texts = self._levels.quantized_origin(), self._job.texts
        if not self._kl:
            return origin
        if texts.for_target and texts.held_out:
            text = digest([one.digest() for one in (*texts.for_target, texts.held_out)])
        else:  # a run that ends at an earlier stage reads no such text, and so changes none
            text = self.saved.record.inputs.get(_TEXT, "") if self.saved.record else ""
        return origin.plus({"quant.target_kl": self._kl, _TEXT: text})

    def is_wanted(self) -> bool:
        return self._job.texts.for_target is not None

    def needs(self) -> list[Stage]:
        return self._levels.for_quantizing()

    def run(self, workers: Workers) -> None:
        """One text ranks the units, a second says how many to raise, and a third confirms that."""
        job, target = self._job, self._kl
        assert job.texts.for_target
        assert job.held_out
        assert target
        ranking, sizing = job.texts.for_target
        chosen_on = _Trials(workers, job, partial(self.evaluator, sizing), "to choose on")
        confirmed_on = _Trials(workers, job, partial(self.evaluator, job.held_out), "to confirm on")
        raises: list[Raise] = []
        if chosen_on.with_margin([]) > target or confirmed_on.kl([]) > target:
            raises = self._in_order(workers, ranking)

        counts = range(len(raises))
        count = bisect_left(counts, True, key=lambda n: chosen_on.with_margin(raises[:n]) <= target)
        first_kl = confirmed_on.kl(raises[:count])
        if first_kl > target:
            if (best := confirmed_on.kl(raises)) > target:
                raise SmoothError(
                    f"quant.target_kl={target:g} cannot be met. The best KL divergence is "
                    f"{best:.3g}, with nearly every module unquantized. Set a target above that, "
                    "and the same command goes on from the saved scales."
                )
            count = bisect_left(
                counts, True, count + 1, key=lambda n: confirmed_on.kl(raises[:n]) <= target
            )
        found = {
            "raised": raising.taken(raises[:count]),
            "chosen_kl": chosen_on.kl(raises[:count]),
            "first_kl": first_kl,
            "confirmed": first_kl <= target,
        }
        self.saved.save(found)

    def _in_order(self, workers: Workers, text: Corpus) -> list[Raise]:
        job, quant = self._job, self._job.settings.quant
        losses = at_8 = unit_losses(workers, job, self.evaluator(text))
        if narrow := raising.to_eight_bits(job.selection):
            selection = raising.apply(job.selection, quant, narrow)
            at_8 = unit_losses(workers, job, self.evaluator(text, selection))
        return raising.in_order(job.selection, quant, job.shapes, losses, at_8)


class _Trials:
    """Evaluates the model on one text, after the first few of one list of raises."""

    def __init__(
        self, workers: Workers, job: Job, evaluator: Callable[[Selection], Evaluator], text: str
    ) -> None:
        self._workers, self._job, self._evaluator, self._text = workers, job, evaluator, text
        run = evaluator(job.selection).run
        self._original = self._run(Task(f"original {text}", run, (ORIGINAL,))).states
        self._figures: dict[int, Record] = {}

    def kl(self, raises: Sequence[Raise]) -> float:
        return self._tried(raises)[SMOOTHED]["kl"]

    def with_margin(self, raises: Sequence[Raise]) -> float:
        """The top of the KL divergence's interval, which other text is unlikely to exceed."""
        top, intervals = _WIDEST_MARGIN * self.kl(raises), self._tried(raises).get("intervals")
        return min(top, intervals[SMOOTHED]["kl"][1]) if intervals else top

    def _tried(self, raises: Sequence[Raise]) -> Record:
        job, count = self._job, len(raises)
        if count not in self._figures:
            selection = raising.apply(job.selection, job.settings.quant, raising.taken(raises))
            score = self._evaluator(selection).score
            task = Task(f"try {count} raises {self._text}", score, (self._original,))
            self._figures[count] = self._run(task)
            log.info("%d raises give %.4g on the text %s.", count, self.kl(raises), self._text)
        return self._figures[count]

    def _run(self, task: Task) -> Any:
        pool = evaluation_pool(self._job)
        return run_tasks(self._workers, [task], pool, label="target", unit="model")[task.name]
