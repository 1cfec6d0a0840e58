"""The convert stage: folds the scales into new shards, quantizes the export, and gates both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.source import INDEX
from ray_smooth.errors import SmoothError
from ray_smooth.export.contents import Contents, moved_tensors
from ray_smooth.export.ranges import static_ranges
from ray_smooth.export.tensors import QuantizedModel
from ray_smooth.plan.configs import first_of_each_kind, language_config
from ray_smooth.plan.site import Layer, sites_by_layer
from ray_smooth.run.checkpoints import GateErrors, SavedCheckpoint, list_copies
from ray_smooth.run.folders import ResultFolder
from ray_smooth.run.job import Job
from ray_smooth.run.journal import Journal
from ray_smooth.run.output import Output
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.stages.converter import Converter, Export
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.target import Target
from ray_smooth.stages.tasks import Workers
from ray_smooth.stages.walking import Part, WalkingStage
from ray_smooth.stages.writing import Conclude, Writing
from ray_smooth.utils.records import Listing


@dataclass(frozen=True)
class Gated:
    """Shards that have passed the gate, and wait in the stage's journal to be published."""

    shards: Mapping[ResultFolder, Shards]
    files: Mapping[ResultFolder, Listing]
    errors: GateErrors


class Convert(WalkingStage):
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
                export = self.checkpoints[self._output.quantized].record
                if export and (settings := self.target.keeping(export.inputs)):
                    message += f" To keep it, set {' '.join(settings)}."
                elif "smooth" in changed and self._job.selection.kept:
                    message += " If it has every site smoothed, 'smooth.include=[*]' keeps it."
                return message + self._job.pictures_advice(changed)
        return None

    def discard(self) -> None:
        """Remove the shards that wait to be published, and what the check has saved."""
        self._output.discard_journals(["convert", "check"])

    def part(self, workers: Workers, earlier: Sequence[Part]) -> Part:
        job, output, missing = self._job, self._output, self.missing()
        names = sorted(result.folder.name for result in missing)
        inputs = self.target.quantized_origin().record() | {"folders": names}
        journal = output.journal("convert", inputs, *names)
        shards = {result: self._empty_shards(result, journal) for result in missing}
        journal.mark("shards")
        folds, export = SavedFolds.open(output.scales, job.sites), None
        if output.quantized in shards:
            selection, levels = self.target.selection, self.target.levels()
            self._require_room(shards[output.quantized])
            stats, aligned = self._scales.stats.folder, self._scales.aligned_taps()
            ranges = static_ranges(selection, stats, folds.load(), aligned)
            export = Export(
                shards[output.quantized], selection, ranges, levels, moved_tensors(selection)
            )

        def conclude(errors: GateErrors, files: Mapping[Path, Listing]) -> None:
            listed = {result: files[one.folder] for result, one in shards.items()}
            self.gated = Gated(shards, listed, errors)

        converter = Converter(job.weights, folds, shards.get(output.model), export)
        return converting(workers, job, converter, journal, conclude)

    def _require_room(self, export: Shards) -> None:
        limit = self._job.settings.quant.max_size
        size = sum((export.folder / file).stat().st_size for file in export.files)
        if limit and size > limit:
            raise SmoothError(
                f"The export would take {size:,} bytes, which is more than was planned, and above "
                f"quant.max_size. Lower that by {size - limit:,} bytes."
            )

    def _empty_shards(self, result: ResultFolder, journal: Journal) -> Shards:
        """The shards to fill. Those of an interrupted run are taken as they are."""
        job, folder = self._job, journal.folder / result.folder.name
        source = job.weights.shards
        changes = writer.SAME_TENSORS if job.weights.is_decoded else None
        if result == self._output.quantized:
            quantized = QuantizedModel(job.weights, self.target.selection, Folds(), {})
            contents = Contents(job.weights, quantized, moved_tensors(quantized.selection))
            changes = writer.Changes(dropped=contents, added=contents.describe)
        if not journal.has("shards"):
            writer.create_shards(source, folder, changes)
        if changes:
            return Shards.of_files(folder, source.files).unstack(job.layout.stacked)
        return replace(source, folder=folder)


def converting(
    workers: Workers, job: Job, converter: Converter, journal: Journal, conclude: Conclude
) -> Part:
    """The part of a walk that writes the converter's shards and gates each changed layer."""
    changed = sites_by_layer(converter.saved.sites)
    # Random scales test the site table, so one layer of each kind is enough.
    stressed = first_of_each_kind(language_config(job.config), converter.saved.sites)

    def visit(names: Sequence[str], layer: Layer | None) -> Converter:
        gated = layer if layer in changed else None
        return replace(converter.only(names), gated=gated, stress=layer in stressed)

    targets = [converter.model, converter.export.target if converter.export else None]
    work = Writing(converter.source.shards, job.layout.layers, [*filter(None, targets)], visit)
    return work.part("convert", workers, job, journal, conclude)
