"""Decides which stages a run still needs, from what its output folder holds."""

from ray_smooth.errors import SmoothError
from ray_smooth.job import Job
from ray_smooth.output import Inputs, Output, Published, saved_inputs

_ORDER = ("calibrate", "search", "convert", "evaluate")


class Todo:
    """It refuses to replace a finished result without leave."""

    def __init__(self, job: Job, output: Output, store: Output) -> None:
        self.job, self.output, self._store = job, output, store
        self.stats = (job.given and job.given.folder) or store.stats.folder
        self.inputs: dict[Published, Inputs] = {
            output.model: job.search_inputs,
            output.quantized: job.export_inputs,
        }
        settings = job.settings
        asked = {output.model: settings.write_model, output.quantized: settings.export}
        output.refuse_foreign_folders()
        self.wanted = self._wanted(any(asked.values()))
        self.checkpoints = [
            result
            for result, inputs in self.inputs.items()
            if asked[result] and "convert" in self.wanted and not result.holds(inputs)
        ]
        self.left = self._left()
        conflicts = [result.conflict(inputs) for result, inputs in self.inputs.items()]
        if "calibrate" in self.left:
            conflicts.append(store.stats_conflict(job.stats_inputs, job.tap_widths))
            if job.corpus:
                job.engine()  # refuses an engine that cannot run
        if (conflict := next(filter(None, conflicts), None)) and not settings.overwrite:
            raise SmoothError(f"{conflict}\nChoose another output_dir, or set overwrite=true.")

    def has_stats(self) -> bool:
        job = self.job
        if job.given and not job.given.imported:
            return bool(job.given.folder)
        return self._store.has_stats(job.stats_inputs, job.tap_widths)

    def has_scales(self) -> bool:
        return self.output.has_scales(self.job.search_inputs)

    def has_evaluation(self) -> bool:
        return saved_inputs(self.output.evaluation) == self.job.evaluation_inputs

    def _wanted(self, writes: bool) -> list[str]:
        job, last = self.job, self.job.settings.stage
        stages = [stage for stage in _ORDER[:3] if stage != "convert" or writes]
        if last in _ORDER[:2]:
            stages = stages[: stages.index(last) + 1]
        if job.held_out:  # a limit is checked before anything is published
            stages.insert(2 if job.settings.evaluate.max_kl else len(stages), "evaluate")
        return stages if job.plan.taps else stages[1:]

    def _left(self) -> set[str]:
        """A stage whose result is gone runs again only if a later one has need of it."""
        last = self.wanted[-1] if self.wanted else None
        left = {"convert"} if self.checkpoints else set()
        if "evaluate" in self.wanted and not self.has_evaluation():
            left.add("evaluate")
        static = self.job.selection.static_taps and (
            "evaluate" in left or self.output.quantized in self.checkpoints
        )
        if (left or last == "search") and not self.has_scales():
            left.add("search")
        if ("search" in left or static or last == "calibrate") and not self.has_stats():
            left.add("calibrate")
        return left & set(self.wanted)
