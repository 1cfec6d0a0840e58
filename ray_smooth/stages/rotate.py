"""The rotate stage: writes the same model in another basis, for the other stages to start from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.rotated import RotatedWeights
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.source import INDEX, Source
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.errors import GateError, SmoothError
from ray_smooth.gate import rotation as gate
from ray_smooth.modeling.loading import load_config
from ray_smooth.numbers.packing import TensorSpec
from ray_smooth.plan.site import Layer
from ray_smooth.run.checkpoints import GateErrors, SavedCheckpoint, list_copies
from ray_smooth.run.job import Job
from ray_smooth.run.journal import Journal
from ray_smooth.run.output import Output, refuse_foreign_folder
from ray_smooth.run.saved import Origin
from ray_smooth.settings.schema import Settings
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Task, Workers, run_tasks
from ray_smooth.stages.walking import run_walk
from ray_smooth.stages.writing import Writing, written
from ray_smooth.streaming.workspace import Visit, Workspace
from ray_smooth.utils.records import Listing, Record, digest

_GENERATED = ("config.json", INDEX)


def sweep_folder(job: Job, root: Path) -> Path:
    """Where a sweep keeps this job's rotated model, for all the runs that can share it."""
    return root / f"rotation-{digest(_origin(job).inputs)}"


def needs_twin(job: Job) -> bool:
    """Whether the job must show, against an unrotated twin, that its rotation does no harm.

    A rotation pays for integers whose step follows the largest value. Elsewhere it seldom does,
    and only the two finished models can tell: unsmoothed rounding loses more than either.
    """
    settings = job.settings
    if not (job.rotation and job.held_out and settings.evaluate.require_gain):
        return False
    if all(scheme.gains_by_rotation for scheme in set(job.selection.schemes.values())):
        return False
    if settings.stats or settings.quant.chooses_bits:
        raise SmoothError(
            "In this scheme a rotation usually raises the loss, and with "
            f"{'stats=' if settings.stats else settings.quant.chooses_bits} the job cannot compare "
            "itself with an unrotated one. Remove rotate=true, or set evaluate.require_gain=false."
        )
    return True


def twin_settings(settings: Settings, output: Output) -> Settings:
    """Those of the unrotated twin, which only searches, rounds and evaluates."""
    unlimited: dict[str, Any] = {
        "max_kl": None,
        "require_gain": False,
        "served": False,
        "sensitivity": False,
    }
    unlimited["compare"] = ()
    return settings.model_copy(
        update={
            "rotate": False,
            "output_dir": str(output.unrotated),
            "stage": "all",
            "write_model": False,
            "export": False,
            "upload_to": None,
            "overwrite": True,
            "evaluate": settings.evaluate.model_copy(update=unlimited),
        }
    )


def _origin(job: Job) -> Origin:
    stamp, seed = job.weights.shards.stamp(), job.settings.seed
    return Origin({"model": stamp, "weights": job.weights_digest, "seed": seed})


class Rotate(Stage):
    """`store` is the output folder that holds the rotated model. A sweep's runs share one."""

    name = "rotate"
    saved: SavedCheckpoint

    def __init__(self, job: Job, store: Output) -> None:
        assert job.rotation
        self._job, self._store, self._rotation = job, store, job.rotation
        self._origin, result = _origin(job), store.rotated
        refuse_foreign_folder(result)
        files, copies = job.weights.shards.files, list_copies(job.source)
        self.saved = SavedCheckpoint(result, lambda: self._origin, files, copies, _GENERATED)

    def rotated_job(self) -> Job:
        """The same job, with the rotated model as its source."""
        job = self._job
        source = Source(
            self.saved.result.folder,
            repo=None,
            remote_files=tuple(job.source.left_out()),  # so that they count as left out
            trusted=job.source.trusted,
            stamp=digest(self._origin.inputs),  # so that writing it again outdates nothing
        )
        return replace(
            job,
            source=source,
            config=load_config(source.folder, source.trusted),
            stored_size=job.size,
            unrotated=job.weights,
        )

    def is_wanted(self) -> bool:
        return True

    def is_saved(self) -> bool:
        return self.saved.is_whole()

    def conflict(self, runs: bool) -> str | None:
        folder, changed = self.saved.result.folder, self.saved.changes()
        return changed and f"{folder} was rotated with other settings ({changed})."

    def run(self, workers: Workers) -> None:
        """If only the small files have changed, the shards stay."""
        source = self._job.source
        journal = self._store.journal("rotate", self._origin.record(), "rotated")
        staged = journal.folder / "rotated"
        new = None if self.saved.load() else self._rotate(workers, staged, journal)
        self.saved.publish(
            source, staged, new, source.plain_config() | {"tie_word_embeddings": False}
        )
        journal.discard()

    def _rotate(self, workers: Workers, staged: Path, journal: Journal) -> Record:
        """Write and gate the shards. Returns the gate's errors and the files, for the record."""
        job, rotation = self._job, self._rotation
        source = self._weights.source
        if not journal.has("shards"):
            writer.create_shards(source.shards, staged, writer.Changes((), self._untied))
            journal.mark("shards")
        target = Shards.of_files(staged, source.shards.files).unstack(rotation.stacked)
        record: Record = {}

        def visit(names: Sequence[str], layer: Layer | None) -> Rotator:
            return Rotator(self._weights.only(names), target.only(names), layer)

        def conclude(errors: GateErrors, files: Mapping[Path, Listing]) -> None:
            record.update(layers=ends | errors, files=files[staged])

        task = Task("gate rotated ends", gate.verify_ends, (self._weights.only(rotation.ends),))
        part = Writing(target, rotation.layers, [target], visit).part(
            self.name, workers, job, journal, conclude
        )
        try:
            found = run_tasks(workers, [task], part.pool, label="gate", unit="checks")
        except GateError:
            journal.discard()
            raise
        ends = {"ends": found[task.name]}
        run_walk(workers, [part])
        return record

    @cached_property
    def _weights(self) -> RotatedWeights:
        job, rotation = self._job, self._rotation
        source = Weights.open(job.source, rotation.stacked)
        return RotatedWeights(source, rotation, job.settings.seed)

    def _untied(self, name: str) -> dict[str, TensorSpec]:
        """The tensor that goes beside this one, if it stood for both the embedding and the head."""
        source = self._weights.source
        return {
            new: TensorSpec(source.dtypes[name], source.shapes[name])
            for new, old in self._rotation.untied.items()
            if old == name
        }


@dataclass(frozen=True)
class Rotator(Visit):
    """Writes all the tensors of `target`, and gates their layer if they are one."""

    weights: RotatedWeights
    target: Shards
    layer: Layer | None

    def reads(self) -> Sequence[Shards]:
        return [self.weights.source.shards] if self.layer else ()

    def finish(self, space: Workspace) -> dict[str, Any]:
        weights, errors = replace(self.weights, source=space.weights(self.weights.source)), {}
        checksums = self._write(weights)
        gate.verify_written(weights, checksums)
        if layer := self.layer:
            names = [n for n in weights.source.layer(layer.name) if n not in weights.rotation.joins]
            errors[layer.name] = gate.verify_layer(weights, layer, names)
        return written({self.target.folder.name: checksums}, errors)

    def _write(self, weights: RotatedWeights) -> writer.Checksums:
        with writer.writing(self.target) as shards:
            for name in self.target.entries:
                if weights.changes(name):
                    for first_row, block in weights.blocks(name):
                        shards.put(name, block, first_row)
                else:
                    writer.copy_tensor(weights.source, name, [shards])
        return shards.checksums
