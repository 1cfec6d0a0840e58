"""The target stage: gives the most harmful modules more bits, until `quant.target_kl` holds."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ray_smooth.corpus.chunks import Corpus
from ray_smooth.errors import SmoothError
from ray_smooth.evaluation.evaluator import Evaluator
from ray_smooth.evaluation.predictions import SMOOTHED, EvaluationRecord
from ray_smooth.evaluation.recipes import ends_recipe, layer_recipes
from ray_smooth.export import raising
from ray_smooth.export.raising import Raise
from ray_smooth.export.selection import Selection
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.saved import Origin, Saved
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.stages.measuring import unit_losses
from ray_smooth.stages.round import Round
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Workers
from ray_smooth.stages.trials import Trials
from ray_smooth.utils.records import Record, StageRecord, digest, saved_record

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
        selection, levels = selection or self.selection, self.levels_folder
        recipes = layer_recipes(layers, selection, folds, stats, levels)
        ends = ends_recipe(selection, folds, levels)
        return Evaluator(job.layered, text, recipes, job.layered_unrotated, ends)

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
        journal = self._output.journal(self.name, self._origin().record())
        texts = {"to choose on": sizing, "to confirm on": job.held_out}
        trials = Trials(workers, job, journal, self.evaluator, texts)
        chosen_on, confirmed_on = (partial(trials.figures, text) for text in texts)
        trials.run([(text, 0) for text in texts])
        if _with_margin(chosen_on(0)) > target or _kl(confirmed_on(0)) > target:
            trials.raises = self._in_order(workers, ranking)

        most = len(trials.raises)
        count = trials.least("to choose on", 0, lambda figures: _with_margin(figures) <= target)
        first_kl = _kl(confirmed_on(count))
        if first_kl > target:
            if (best := _kl(confirmed_on(most))) > target:
                raise SmoothError(
                    f"quant.target_kl={target:g} cannot be met. The best KL divergence is "
                    f"{best:.3g}, with nearly every module unquantized. Set a target above that, "
                    "and the same command goes on from the saved scales."
                )
            count = trials.least("to confirm on", count + 1, lambda figures: _kl(figures) <= target)
        found = {
            "raised": raising.taken(trials.raises[:count]),
            "chosen_kl": _kl(chosen_on(count)),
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


def _kl(figures: Record) -> float:
    return figures[SMOOTHED]["kl"]


def _with_margin(figures: Record) -> float:
    """The top of the KL divergence's interval, which other text is unlikely to exceed."""
    top, intervals = _WIDEST_MARGIN * _kl(figures), figures.get("intervals")
    return min(top, intervals[SMOOTHED]["kl"][1]) if intervals else top
