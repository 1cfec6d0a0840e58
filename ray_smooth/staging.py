"""The checkpoints of a run, from empty shards under a temporary name to their publication."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.reader import Checkpoint
from ray_smooth.checkpoint.source import INDEX
from ray_smooth.conversion import Conversion, Export
from ray_smooth.export import files
from ray_smooth.export.tensors import Quantized, static_ranges
from ray_smooth.job import Job
from ray_smooth.output import Output, Published
from ray_smooth.search.results import load_folds
from ray_smooth.storage import file_digest


class Staging:
    def __init__(
        self, job: Job, output: Output, wanted: Collection[Published], stats: Path
    ) -> None:
        self._job, self._output, self._stats = job, output, stats
        names = sorted(result.folder.name for result in wanted)
        inputs = job.export_inputs | {"folders": names, "file": file_digest(output.scales)}
        self.journal = output.journal("convert", inputs, *names)
        self._model, self._export = (
            self.journal.folder / result.folder.name if result in wanted else None
            for result in (output.model, output.quantized)
        )

    def conversion(self) -> Conversion:
        job, source, scales = self._job, self._job.checkpoint, self._output.scales
        if not self.journal.has("shards"):
            if self._model:
                writer.create_shards(source, self._model)
            if self._export:
                files.create_shards(
                    source, Quantized(source, job.selection, Folds(), {}), self._export
                )
            self.journal.mark("shards")
        model, export = replace(source, folder=self._model) if self._model else None, None
        if self._export:
            ranges = static_ranges(job.selection, self._stats, load_folds(scales, job.sites))
            export = Export(self._exported, job.selection, ranges)
        return Conversion(source, job.sites, scales, model, export)

    @cached_property
    def _exported(self) -> Checkpoint:
        assert self._export
        return files.open_shards(self._job.checkpoint, self._job.layout, self._export)

    def publish(self, errors: Mapping[str, Mapping[str, float]]) -> None:
        job, output = self._job, self._output
        others, left_out = job.source.other_files()
        record: dict[str, object] = {"layers": errors, "left_out": left_out}
        if self._model:
            writer.copy_files(job.source.folder, self._model, others)
        if self._export:
            copied = [name for name in others if name not in ("config.json", INDEX)]
            writer.copy_files(job.source.folder, self._export, copied)
            config = files.quantization_config(job.selection, job.layout, job.shapes)
            files.write_metadata(self._exported, job.source.folder, config)
        if self._model:
            output.model.publish(self._model, {"inputs": job.search_inputs, **record})
        if self._export:
            record |= {"inputs": job.export_inputs, "modules": len(job.selection.projections)}
            output.quantized.publish(self._export, record)
        self.journal.discard()
