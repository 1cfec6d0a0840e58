"""The target stage: gives modules more bits, as `quant.target_kl` or `quant.max_size` asks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray_smooth.corpus.chunks import Corpus
from ray_smooth.evaluation.evaluator import Evaluator
from ray_smooth.evaluation.predictions import EvaluationRecord
from ray_smooth.evaluation.recipes import ends_recipe, layer_recipes
from ray_smooth.export.levels import LevelReader
from ray_smooth.export.selection import Selection
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.saved import Origin, Saved
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.stages.choosing import Chooser, Measured
from ray_smooth.stages.round import Round
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Workers
from ray_smooth.utils.records import StageRecord, digest, saved_record

_TEXT = "the target's held-out text"  # among the inputs


class TargetRecord(StageRecord):
    raised: dict[str, str | None]
    measured: Measured | None = None
    curve: list[list[float]] | None = None  # sizes, each with the least loss that is estimated
    # Only with `quant.target_kl`:
    chosen_kl: float | None = None
    first_kl: float | None = None
    confirmed: bool | None = None


class Target(Stage):
    """It also says how the final model is quantized, even where there is nothing to choose."""

    name = "target"
    saved: Saved[TargetRecord]

    def __init__(self, job: Job, output: Output, levels: Round) -> None:
        self._job, self._output, self._levels, self.scales = job, output, levels, levels.scales
        self._quant = job.settings.quant
        self.saved = Saved(output.target, TargetRecord, self._origin)

    @property
    def selection(self) -> Selection:
        """Each module's scheme. If there is a choice, it is final once this stage is saved."""
        if not (record := self.saved.load()):
            return self._job.selection
        raised = self._job.ladder.apply(record.raised)
        # A target holds for the very weights that its trials ran, which were rounded to nearest.
        return raised if self._quant.target_kl else replace(raised, raised=frozenset())

    def levels(self, selection: Selection | None = None) -> LevelReader:
        """The stored levels of the run's own selection, or those that a trial's can use."""
        rounder = None if selection else self._rounder()
        base, schemes = self._job.selection.schemes, (selection or self.selection).schemes
        stored = LevelReader.open(self._levels.folder) if self._levels.folder else LevelReader({})
        files = stored.only(name for name, own in schemes.items() if own is base.get(name)).files
        more = LevelReader.open(rounder.folder).files if rounder and rounder.folder else {}
        return LevelReader({**files, **more})

    def quantized_origin(self) -> Origin:
        """All that the quantized smoothed model depends on."""
        if not self._quant.chooses_bits:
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
        return [*self._levels.for_quantizing(), *([self] if self.is_wanted() else [])]

    def evaluator(self, text: Corpus, selection: Selection | None = None) -> Evaluator:
        """For the run's own selection, unless another is given."""
        job, layers = self._job, self._job.layout.layers
        folds, stats = SavedFolds.open(self._output.scales, job.sites), self.scales.stats.folder
        levels, selection = self.levels(selection), selection or self.selection
        recipes = layer_recipes(layers, selection, folds, stats, levels, self.scales.aligned_taps())
        ends = ends_recipe(selection, folds, levels)
        return Evaluator(job.layered, text, recipes, job.layered_unrotated, ends)

    def is_wanted(self) -> bool:
        return self._job.texts.for_target is not None

    def is_goal(self) -> bool:
        return self.is_wanted() and not self.saved.load()

    def is_saved(self) -> bool:
        rounder = self._rounder()
        return bool(self.saved.load()) and (not rounder or rounder.is_saved())

    def needs(self) -> list[Stage]:
        return [
            *self._levels.for_quantizing(),
            *([] if self._quant.target_kl else self.scales.needs()),
        ]

    def run(self, workers: Workers) -> None:
        if not self.saved.load():
            earlier = self.saved.record.measured if self.saved.record else None
            chooser = Chooser(workers, self._job, self.evaluator, self._measured_origin(), earlier)
            if self._quant.target_kl:
                journal = self._output.journal(self.name, self._origin().record())
                self.saved.save(chooser.for_target(journal))
            else:
                self.saved.save(chooser.for_size())
        if (rounder := self._rounder()) and not rounder.is_saved():
            rounder.run(workers)

    def _rounder(self) -> Round | None:
        """The stage that rounds the raised modules, unless all take the nearest level."""
        if not self.saved.load():
            return None
        job, final = self._job, self.selection
        own = [
            p
            for p in final.rounded
            if final.schemes[p.module] is not job.selection.schemes[p.module]
        ]
        raised = replace(job, selection=final.part(own))
        return Round(raised, self._output, self.scales, self._output.raised) if own else None

    def _origin(self) -> Origin:
        if not self._quant.chooses_bits:
            return self._levels.quantized_origin()
        asked = {"quant.target_kl": self._quant.target_kl, "quant.max_size": self._quant.max_size}
        return self._measured_origin().plus({key: one for key, one in asked.items() if one})

    def _measured_origin(self) -> Origin:
        texts = self._job.texts
        if texts.for_target and texts.held_out:
            text = digest([one.digest() for one in (*texts.for_target, texts.held_out)])
        else:  # a run that ends at an earlier stage reads no such text, and so changes none
            text = self.saved.record.inputs.get(_TEXT, "") if self.saved.record else ""
        return self._levels.quantized_origin().plus({_TEXT: text})
