"""One rank of an engine, with its recorder: all that a collector does apart from Ray."""

import traceback
from pathlib import Path

import torch

from ray_smooth.corpus.chunks import Chunk
from ray_smooth.engines.base import Engine, EngineSpec
from ray_smooth.errors import SmoothError
from ray_smooth.process import gc_paused, keep_freed_memory
from ray_smooth.stats.merge import Partial
from ray_smooth.stats.recorder import Recorder, Sampling
from ray_smooth.stats.rows import save_rows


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
        self.engine = _start(spec.on(torch.device(device)), torch.device(device), rendezvous)
        keep_freed_memory()

    def collect(self, chunk: Chunk, sampling: Sampling) -> Partial:
        """Run a chunk, save its sampled rows, and return its vectors."""
        spec = self._spec
        recorder = Recorder(spec.taps, spec.ranks, self.engine.device, sampling, chunk.lengths)
        self.engine.run(chunk, recorder)
        partial, samples = recorder.finish()
        if samples:
            repeated = {t.name for t in spec.taps if self._number % t.replication(spec.ranks)}
            own = {name: sample for name, sample in samples.items() if name not in repeated}
            save_rows(self._folder, chunk.number, self._number, own)
        return partial


def _start(spec: EngineSpec, device: torch.device, rendezvous: str | None) -> Engine:
    if spec.name == "transformers":
        with gc_paused():
            from ray_smooth.engines.transformers_engine import start

            return start(spec, device)
    try:
        with gc_paused():
            from ray_smooth.engines.vllm_engine import VllmEngine

        return VllmEngine(spec, device, rendezvous)
    except SmoothError:
        raise
    except Exception as error:
        if isinstance(error, torch.distributed.DistError) or "by peer" in str(error):
            raise  # a lost rank or a taken port, which new actors may get past
        origin = traceback.extract_tb(error.__traceback__)[-1]
        raise SmoothError(
            f"vLLM could not start on {device.type}: {type(error).__name__}: {error}\n"
            f"It was raised at {origin.filename}:{origin.lineno}: {origin.line}\n"
            "Mend that, or use engine=transformers."
        ) from error
