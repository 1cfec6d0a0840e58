"""Runs the real job on a pretend GPU that keeps no floats, and counts each task's work.

The model's files and all large results are sparse files, which take no room.
"""

import gc
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ray_smooth.checkpoint import holding, shards
from ray_smooth.checkpoint.writer import ShardWriter
from ray_smooth.report.estimate import Work
from ray_smooth.stages import walker
from ray_smooth.stats import rows
from ray_smooth.utils import files
from ray_smooth.utils.records import file_digest
from tests import pretend_gpu, stages

_NAMES = {dtype: name for name, dtype in shards.DTYPES.items()}
_REAL_BYTES = 1 << 16  # at most, of a read whose values the host may need
_STAGES = {"check": "convert", "weigh": "calibrate"}  # as in the summary
_HOST_MEMORY = 2 * 10**12


@dataclass
class Counted:
    """One step of one task."""

    stage: str
    place: str
    lane: str | None
    work: Work
    peak: int


@dataclass
class Tally:
    steps: list[Counted] = field(default_factory=list)
    read: dict[str, int] = field(default_factory=lambda: defaultdict(int))  # by folder
    stored: int = 0  # the bytes read and written in the present step

    @contextmanager
    def step(self, stage: str, place: str, lane: str | None = None) -> Iterator[None]:
        self.stored = 0
        with pretend_gpu.counting(hollow=True) as counts:
            yield
        work = Work(
            storage=self.stored,
            copied=counts.up + counts.down,
            narrow_flops=counts.flops[2],
            wide_flops=counts.flops[4] + counts.flops[8],
            traffic=counts.traffic,
            launches=counts.launches,
        )
        self.steps.append(Counted(stage, place, lane, work, counts.peak))


class CountingWorkers(stages.InProcess):
    """One worker with one GPU. It reads nothing ahead, so each read counts for its own task."""

    memory = pretend_gpu.MEMORY

    def __init__(self, tally: Tally) -> None:
        super().__init__(1, pretend_gpu.GPU)
        self._tally = tally

    def run(self, tasks: Any, pool: Any, done: Any) -> None:
        for task in tasks:
            stage = "evaluate" if task.name.startswith("compare") else "convert"
            with self._tally.step(stage, task.name):
                super().run([task], pool, done)

    def walk(self, route: Any, pool: Any, done: Any) -> None:
        self._walk(route, done)
        gc.collect()  # as the worker actor does

    def _walk(self, route: Any, done: Any) -> None:
        worker, states, step = walker.Walker(pretend_gpu.GPU), {}, self._tally.step
        call = worker._call

        def counted(part: str, method: Any, *args: Any) -> Any:
            with step(_STAGES.get(part, part), task.place, args[0] if args else None):
                return call(part, method, *args)

        worker._call = counted
        for task in route():
            with step(_STAGES.get(first := next(iter(task.visits)), first), task.place):
                worker.begin(task, None)
            for lane in task.lanes:
                states[lane] = worker.advance(lane, states.get(lane))
                # The last layer saves none, but stands for layers that do.
                self._tally.steps[-1].work += Work(storage=_size(states[lane]))
            done(task, worker.finish())


def _size(value: Any) -> int:
    return sum(x.nbytes for x in tree_leaves(value) if isinstance(x, Tensor))


def _write_sparse(path: Path, tensors: Mapping[str, Tensor]) -> int:
    """A safetensors file that holds only its whole numbers. Returns its size."""
    header, end = {}, 0
    for name, x in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        start, end = end, end + x.nbytes
        header[name] = {"dtype": _NAMES[x.dtype], "shape": x.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in header:
            if tensors[name].dtype == torch.int64:
                file.write(tensors[name].contiguous().numpy().tobytes())
        file.truncate(8 + len(text) + end)
    return end


@contextmanager
def hollow_storage(tally: Tally) -> Iterator[None]:
    """Count the job's reads and writes in place of doing them."""
    read_entry, read_rows, waiting = shards.read_entry, rows.MappedFiles.finite, {}

    def read(
        folder: Path, entry: shards.Entry, offset: int = 0, limit: int | None = None
    ) -> Tensor:
        size = min(entry.size - offset, limit or entry.size)
        tally.stored += size
        tally.read[folder.name] += size
        if size <= _REAL_BYTES or entry.file.startswith("scales"):
            return read_entry(folder, entry, offset, limit)
        return torch.zeros((), dtype=torch.uint8).expand(size)

    def counted_rows(*args: Any) -> Tensor:
        tally.stored += (found := read_rows(*args)).nbytes
        return found

    def keep(path: Path, value: Any) -> None:
        tally.stored += 2 * _size(value)  # it is read once
        waiting[path] = value

    def put(writer: ShardWriter, name: str, values: Tensor, offset: int) -> None:
        tally.stored += values.cpu().nbytes

    def save_rows(tensors: Mapping[str, Tensor], path: Path) -> None:
        tally.stored += _write_sparse(path, tensors)

    def save_levels(path: Path, modules: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Any]:
        tensors = {f"{name}.{key}": x for name, own in modules.items() for key, x in own.items()}
        tally.stored += _write_sparse(path, tensors)
        return files.describe(path, "")

    def digest(path: Path) -> str:
        tally.stored += path.stat().st_size
        return ""

    def read_back(shard: shards.Shards, *_: Any) -> dict[str, Any]:
        tally.read[shard.folder.name] += shard.size()
        return files.describe(path := shard.folder / shard.files[0], digest(path))

    def kernel(target: Tensor, now: Tensor, step: Tensor, *_: Any) -> None:
        pretend_gpu.launch(target.nbytes + 2 * now.nbytes + step.nbytes)

    memory_of = holding.memory_of
    replacements = {
        "checkpoint.shards.read_entry": read,
        "checkpoint.holding.read_entry": read,
        "checkpoint.holding.memory_of": lambda d: _HOST_MEMORY if d.type == "cpu" else memory_of(d),
        "checkpoint.shards.Shards.content_digest": lambda _: "",
        "checkpoint.writer.ShardWriter.put_bytes": put,
        "stats.rows._save": save_rows,
        "stats.rows.MappedFiles.finite": counted_rows,
        "gradients.layerwise.keep": keep,
        "gradients.layerwise.kept": waiting.pop,
        "stages.round.save_levels": save_levels,
        "stages.round._scales_digest": lambda _: "",
        "stages.writing.read_back": read_back,
        "utils.files.file_digest": lambda path: (
            digest(path) if _is_large(path) else file_digest(path)
        ),
        "rounding.gptq._block_rounder": lambda _: kernel,
        "pipeline.check_disk": lambda *_: None,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(f"ray_smooth.{name}", replacement))
        stack.enter_context(patch("tests.stages.sent", lambda value: value))
        yield


def _is_large(path: Path) -> bool:
    return path.stat().st_size >= files._TRUSTED_BYTES
