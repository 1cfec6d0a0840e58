"""The convert stage: folds the scales into new shards, quantizes the export, and gates both."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.source import INDEX
from ray_smooth.errors import GateError
from ray_smooth.export.levels import LevelReader
from ray_smooth.export.ranges import static_ranges
from ray_smooth.export.tensors import QuantizedModel
from ray_smooth.modeling.loading import load_config
from ray_smooth.plan.configs import first_of_each_kind, language_config
from ray_smooth.run.checkpoints import GateErrors, SavedCheckpoint, list_copies
from ray_smooth.run.folders import ResultFolder
from ray_smooth.run.job import Job
from ray_smooth.run.journal import Journal
from ray_smooth.run.output import Output
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.stages.converter import Converter, Export
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.target import Target
from ray_smooth.stages.tasks import Pool, Task, Workers, list_written, run_tasks
from ray_smooth.utils.records import Listing


@dataclass(frozen=True)
class Gated:
    """Shards that have passed the gate, and wait in the journal's folder to be published."""

    journal: Journal
    shards: Mapping[ResultFolder, Shards]
    files: Mapping[ResultFolder, Listing]
    errors: GateErrors


class Convert(Stage):
    name = "convert"

    def __init__(self, job: Job, output: Output, target: Target) -> None:
        self._job, self._output, self.target, self._scales = job, output, target, target.scales
        self.gated: Gated | None = None
        files, copies = job.weights.shards.files, list_copies(job.source)
        origins = {
            output.model: self._scales.smoothed_origin,
            output.quantized: target.quantized_origin,
        }
        self.checkpoints = {
            result: SavedCheckpoint(
                result,
                origin,
                files,
                copies,
                ("config.json", INDEX) if self.renames(result) else (),
            )
            for result, origin in origins.items()
        }

    def renames(self, result: ResultFolder) -> bool:
        """Whether a checkpoint has other tensors than the source, so its own config and index."""
        return result == self._output.quantized or self._job.weights.is_decoded

    def asked(self) -> list[SavedCheckpoint]:
        settings, output = self._job.settings, self._output
        asked = {output.model: settings.write_model, output.quantized: self._job.exports}
        return [self.checkpoints[result] for result, wanted in asked.items() if wanted]

    def missing(self) -> list[ResultFolder]:
        """The checkpoints whose shards the run has to write."""
        records = {saved.result: saved.load() for saved in self.asked()}
        if all(records.values()):
            return []
        # One of unknown scales might not match the one that is written now.
        return [result for result, one in records.items() if not (one and one.knows_scales)]

    def is_wanted(self) -> bool:
        return self._job.publishes

    def is_goal(self) -> bool:
        return False  # publishing is

    def is_saved(self) -> bool:
        return bool(self.gated) or not self.missing()

    def needs(self) -> list[Stage]:
        exports = self._output.quantized in self.missing()
        return self.target.for_quantizing() if exports else [self._scales]

    def conflict(self, runs: bool) -> str | None:
        for result, saved in self.checkpoints.items():
            # Without a record of its own, the search's says what the folder was made for.
            changed = (saved if saved.record else self._scales.saved).changes()
            if changed and result.folder.exists():
                message = f"{result.folder} holds a finished model of other settings ({changed})."
                export = saved.record if result == self._output.quantized else None
                if export and (settings := self.target.keeping(export.inputs)):
                    message += f" To keep it, set {' '.join(settings)}."
                elif "smooth" in changed and self._job.selection.kept:
                    message += " If it has every site smoothed, 'smooth.include=[*]' keeps it."
                return message
        return None

    def run(self, workers: Workers) -> None:
        job, output, missing = self._job, self._output, self.missing()
        names = sorted(result.folder.name for result in missing)
        inputs = self.target.quantized_origin().record() | {"folders": names}
        journal = output.journal("convert", inputs, *names)
        shards = {result: self._empty_shards(result, journal) for result in missing}
        journal.mark("shards")
        folds, export = SavedFolds.open(output.scales, job.sites), None
        if output.quantized in shards:
            selection, folder = self.target.selection, self.target.levels_folder
            ranges = static_ranges(selection, self._scales.stats.folder, folds.load())
            levels = LevelReader.open(folder) if folder else None
            export = Export(shards[output.quantized], selection, ranges, levels)
        model = shards.get(output.model)
        converter = Converter(job.weights, folds, model, export)
        pool = Pool(job.settings.cluster.converters, job.depth, job.worker_memory)
        try:
            write_shards(workers, converter, pool, journal)
            errors = gate_shards(workers, converter, pool)
        except GateError:
            journal.discard()
            raise
        files = {
            result: list_written(workers, [one.folder / file for file in one.files], pool)
            for result, one in shards.items()
        }
        self.gated = Gated(journal, shards, files, errors)

    def _empty_shards(self, result: ResultFolder, journal: Journal) -> Shards:
        """The shards to fill. Those of an interrupted run are taken as they are."""
        job, folder = self._job, journal.folder / result.folder.name
        source = job.weights.shards
        changes = writer.SAME_TENSORS if job.weights.is_decoded else None
        if result == self._output.quantized:
            quantized = QuantizedModel(job.weights, self.target.selection, Folds(), {})
            changes = writer.Changes(dropped=quantized, added=quantized.describe)
        if not journal.has("shards"):
            writer.create_shards(source, folder, changes)
        if changes:
            return Shards.of_files(folder, source.files).unstack(job.layout.stacked)
        return replace(source, folder=folder)


def write_shards(
    workers: Workers, converter: Converter, pool: Pool, journal: Journal | None
) -> None:
    source = converter.source.shards
    tasks = [
        Task(f"convert {piece}", converter.only(names).write, (names,), source.size(names))
        for piece, names in source.pieces().items()
    ]
    run_tasks(workers, tasks, pool, label="convert", unit="B", journal=journal)


def gate_shards(workers: Workers, converter: Converter, pool: Pool) -> GateErrors:
    """Gate each changed layer, and read back all that was written, even before a crash."""
    layers = converter.by_layer()
    config = load_config(converter.source.folder, converter.source.trusted)
    # Random scales test the site table, so one layer of each kind is enough.
    stressed = first_of_each_kind(language_config(config), converter.saved.sites)
    tasks = [
        Task(f"gate {layer.name}", own.verify_layer, (layer, layer in stressed))
        for layer, own in layers.items()
    ]
    tasks += [
        Task(f"verify {piece}", converter.only(names).verify_piece, (names,))
        for piece, names in converter.source.shards.pieces().items()
    ]
    worst = 0.0

    def watch(errors: Mapping[str, float] | None) -> None:
        nonlocal worst
        worst = max([worst, *(errors or {}).values()])
        workers.set_metric("gate_error", worst)

    found = run_tasks(workers, tasks, pool, label="gate", unit="checks", watch=watch)
    return {layer.name: found[f"gate {layer.name}"] for layer in layers}
