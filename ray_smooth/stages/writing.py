"""What the stages that write a checkpoint share: a walk that writes it, and its reading back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.writer import Checksums
from ray_smooth.errors import GateError
from ray_smooth.gate.written import read_back
from ray_smooth.plan.names import layer_of, stacks_of
from ray_smooth.plan.site import Layer
from ray_smooth.run.checkpoints import GateErrors
from ray_smooth.run.job import Job
from ray_smooth.run.journal import Journal
from ray_smooth.stages.tasks import Pool, Task, Workers, run_tasks
from ray_smooth.stages.walking import Part
from ray_smooth.streaming.workspace import Visit
from ray_smooth.utils.grouping import lists_by_key
from ray_smooth.utils.records import Listing

Conclude = Callable[[GateErrors, Mapping[Path, Listing]], None]  # gets each folder's files


def written(checksums: Mapping[str, Checksums], errors: GateErrors) -> dict[str, Any]:
    """A visit's result. The `checksums` go by the name of the folder."""
    return {"checksums": checksums, "errors": errors}


@dataclass(frozen=True)
class Writing:
    """Each visit gets some of the names of `tensors`: a layer's, or a piece of the others."""

    tensors: Shards
    layers: Sequence[Layer]
    targets: Sequence[Shards]
    visit: Callable[[Sequence[str], Layer | None], Visit]

    def part(
        self, name: str, workers: Workers, job: Job, journal: Journal, conclude: Conclude
    ) -> Part:
        layers, stacks = {layer.name: layer for layer in self.layers}, stacks_of(self.layers)
        inside = lists_by_key((layer_of(name, stacks), name) for name in self.tensors.entries)
        others = [name for layer, names in inside.items() if layer not in layers for name in names]
        places = {layer: inside[layer] for layer in layers} | self.tensors.only(others).pieces()
        pool, worst = Pool(job.settings.cluster.converters, job.depth, job.worker_memory), 0.0

        def watch(result: Mapping[str, Any]) -> None:
            nonlocal worst
            worst = max([worst, *(x for own in result["errors"].values() for x in own.values())])
            workers.set_metric("gate_error", worst)

        def check(results: Mapping[str, Any]) -> None:
            try:
                files = self._read_back(
                    workers, pool, [one["checksums"] for one in results.values()]
                )
            except GateError:
                journal.discard()
                raise
            conclude(
                {k: own for one in results.values() for k, own in one["errors"].items()}, files
            )

        return Part(
            name,
            "B",
            pool,
            journal,
            sizes={place: self.tensors.size(names) for place, names in places.items()},
            visit=lambda place: self.visit(places[place], layers.get(place)),
            conclude=check,
            watch=watch,
        )

    def _read_back(
        self, workers: Workers, pool: Pool, found: Sequence[Mapping[str, Checksums]]
    ) -> dict[Path, Listing]:
        """Once all have written, so that it also sees what a crash or a neighbour has spoilt."""
        tasks: dict[Path, Task] = {}
        for target in self.targets:
            folder = target.folder.name
            every = {name: own for one in found for name, own in one[folder].items()}
            for file, names in lists_by_key((e.file, n) for n, e in target.entries.items()).items():
                arguments = target.only(names), {n: every[n] for n in names if n in every}
                task = Task(f"verify {folder}/{file}", read_back, arguments, target.size(names))
                tasks[target.folder / file] = task
        entries = run_tasks(workers, list(tasks.values()), pool, label="gate", unit="B")
        files: dict[Path, Listing] = {target.folder: {} for target in self.targets}
        for path, task in sorted(tasks.items()):
            files[path.parent][path.name] = entries[task.name]
        return files
