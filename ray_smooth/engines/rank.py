"""One rank of an engine, with its recorder: all that a collector does apart from Ray."""

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ray_smooth.corpus.chunks import Chunk
from ray_smooth.engines.base import Engine, EngineSpec
from ray_smooth.engines.reference import Reference, channel_norms
from ray_smooth.errors import SmoothError
from ray_smooth.stats.merge import ChunkStats
from ray_smooth.stats.recorder import Recorder, Sampling
from ray_smooth.stats.rows import rows_file, save_rows

StartEngine = Callable[[EngineSpec, torch.device, str | None], Engine]

_PASSING = re.compile("by peer|address already in use", re.IGNORECASE)


class Rank:
    def __init__(
        self,
        spec: EngineSpec,
        number: int,
        device: str,
        threads: int,
        folder: Path,
        rendezvous: str | None,
    ) -> None:
        torch.set_num_threads(threads)
        self._spec, self._number, self._folder = spec, number, folder
        start = import_engine(spec.name)
        spec = spec.on(torch.device(device))
        self.engine = start(spec, torch.device(device), rendezvous)
        if spec.reference:
            with vllm_errors(device):
                found = self.collect(spec.reference.chunk, Sampling())
            spec.reference.check(found, spec.taps, number, spec.ranks, spec.dtype)

    def collect(self, chunk: Chunk, sampling: Sampling) -> ChunkStats:
        """Run a chunk, save its sampled rows, and return its vectors."""
        spec = self._spec
        recorder = Recorder(spec.taps, spec.ranks, self.engine.device, sampling, chunk.lengths)
        self.engine.run(chunk, recorder)
        partial, samples = recorder.finish()
        if samples:
            repeated = {t.name for t in spec.taps if self._number % t.replication(spec.ranks)}
            own = {name: sample for name, sample in samples.items() if name not in repeated}
            save_rows(self._folder / rows_file(chunk.number, self._number), own)
        return partial


def make_reference(spec: EngineSpec, chunk: Chunk, device: torch.device) -> Reference:
    """Run a chunk through transformers, one layer at a time."""
    spec = replace(spec, name="transformers", ranks=1, stream=True)
    rank = Rank(spec, 0, device.type, torch.get_num_threads(), Path(), None)
    norms = channel_norms(rank.collect(chunk, Sampling()), spec.taps, 1)
    return Reference(chunk, {tap.name: values for tap, values in norms})


def import_engine(name: str) -> StartEngine:
    """Import an engine's libraries, which takes seconds, and return what starts it."""
    if name == "transformers":
        from ray_smooth.engines.transformers_engine import start

        return lambda spec, device, _: start(spec, device)
    with vllm_errors("this node"):
        from ray_smooth.engines.vllm_engine import VllmEngine

    def start_vllm(spec: EngineSpec, device: torch.device, rendezvous: str | None) -> Engine:
        with vllm_errors(device.type):
            return VllmEngine(spec, device, rendezvous)

    return start_vllm


@contextmanager
def vllm_errors(
    where: str,
    cure: str = "Mend that, or use engine=transformers.",
    kind: type[SmoothError] = SmoothError,
) -> Iterator[None]:
    try:
        yield
    except SmoothError:
        raise
    except Exception as error:
        if isinstance(error, torch.distributed.DistError) or _PASSING.search(str(error)):
            raise  # a lost rank or a taken port, which new actors may get past
        origin = traceback.extract_tb(error.__traceback__)[-1]
        raise kind(
            f"vLLM could not start on {where}: {type(error).__name__}: {error}\n"
            f"It was raised at {origin.filename}:{origin.lineno}: {origin.line}\n{cure}"
        ) from error
