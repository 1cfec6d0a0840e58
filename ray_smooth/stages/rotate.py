"""The rotate stage: writes the same model in another basis, for the other stages to start from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import torch

from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.rotated import RotatedWeights
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.source import INDEX, Source
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.errors import GateError, SmoothError
from ray_smooth.gate import rotation as gate
from ray_smooth.modeling.loading import load_config
from ray_smooth.numbers.packing import TensorSpec
from ray_smooth.run.checkpoints import SavedCheckpoint, list_copies
from ray_smooth.run.job import Job
from ray_smooth.run.journal import Journal
from ray_smooth.run.output import Output, refuse_foreign_folder
from ray_smooth.run.saved import Origin
from ray_smooth.settings.schema import Settings
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Pool, Task, Workers, list_written, run_tasks
from ray_smooth.utils.records import Record, digest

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
    if settings.stats or settings.quant.target_kl:
        raise SmoothError(
            "In this scheme a rotation usually raises the loss, and with "
            f"{'stats=' if settings.stats else 'quant.target_kl'} the job cannot compare itself "
            "with an unrotated one. Remove rotate=true, or set evaluate.require_gain=false."
        )
    return True


def twin_settings(settings: Settings, output: Output) -> Settings:
    """Those of the unrotated twin, which only searches, rounds and evaluates."""
    unlimited = {"max_kl": None, "require_gain": False, "served": False, "sensitivity": False}
    return settings.model_copy(
        update={
            "rotate": False,
            "output_dir": str(output.unrotated),
            "stage": "all",
            "write_model": False,
            "export": False,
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
        rotator = Rotator(self._weights, target)
        pieces = {name: rotator.only(some) for name, some in rotator.target.pieces().items()}
        writes = [
            Task(f"rotate {name}", own.write, (), own.target.size()) for name, own in pieces.items()
        ]
        gates = [Task("gate rotated ends", gate.verify_ends, (self._weights.only(rotation.ends),))]
        for layer in rotation.layers:
            names = [name for name in source.layer(layer.name) if name not in rotation.joins]
            arguments = self._weights.only(names), layer, names
            gates.append(Task(f"gate rotated {layer.name}", gate.verify_layer, arguments))
        checks = [Task(f"verify rotated {name}", own.verify, ()) for name, own in pieces.items()]
        pool = Pool(job.settings.cluster.converters, job.depth, job.worker_memory)
        try:
            run_tasks(workers, writes, pool, label="rotate", unit="B", journal=journal)
            found = run_tasks(workers, gates + checks, pool, label="gate", unit="checks")
        except GateError:
            journal.discard()
            raise
        return {
            "layers": {task.name.removeprefix("gate rotated "): found[task.name] for task in gates},
            "files": list_written(workers, [staged / file for file in source.shards.files], pool),
        }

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
class Rotator:
    """Writes and reads back all the tensors of `target`."""

    weights: RotatedWeights
    target: Shards

    def only(self, names: Sequence[str]) -> Self:
        return replace(self, weights=self.weights.only(names), target=self.target.only(names))

    def write(self, device: torch.device) -> None:
        (file,) = self.target.files
        with writer.writing(self.target, file) as shard:
            for name in self.target.entries:
                if self.weights.changes(name):
                    for first_row, block in self.weights.blocks(name):
                        shard.put(name, block, first_row)
                else:
                    writer.copy_tensor(self.weights.source, name, [shard])

    def verify(self, device: torch.device) -> None:
        gate.verify_written(self.weights, self.target, list(self.target.entries))
