"""Calibration as a walk: a worker takes all the text through one layer, a chunk at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ray_smooth.checkpoint.shards import Shards
from ray_smooth.corpus.chunks import Chunk
from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.transformers_engine import batches, observed
from ray_smooth.plan.site import Layer
from ray_smooth.stats.merge import Totals
from ray_smooth.stats.recorder import Recorder, Sampling
from ray_smooth.stats.rows import rows_file, save_rows
from ray_smooth.streaming.layered import LayeredModel
from ray_smooth.streaming.states import State
from ray_smooth.streaming.workspace import Visit, Workspace
from ray_smooth.utils.files import list_files


class LayerCalibration(Visit):
    """`spec` has the layer's own taps. Each of the `chunks` is a lane. The rows go to `folder`."""

    def __init__(
        self,
        source: LayeredModel,
        layer: Layer,
        spec: EngineSpec,
        chunks: Mapping[str, tuple[Chunk, Sampling]],
        momentum: float,
        folder: Path,
    ) -> None:
        self._source, self._layer, self._spec = source.only(layer), layer, spec
        self._chunks, self._momentum, self._folder = chunks, momentum, folder
        self._totals: Totals | None = None
        self._files: list[str] = []

    def reads(self) -> Sequence[Shards]:
        return [self._source.weights[self._layer.name].shards]

    def advance(self, space: Workspace, lane: str, state: list[State] | None) -> list[State]:
        (chunk, sampling), spec = self._chunks[lane], self._spec.on(space.device)
        layer = space.loaded(self._source, self._layer, getattr(torch, spec.dtype))
        recorder = Recorder(spec.taps, 1, space.device, sampling, chunk.lengths)
        form = observed(layer.model.model, spec.taps, recorder)
        states = layer.pass_on(batches(chunk, space.device), state, form)
        vectors, samples = recorder.finish()
        self._totals = self._totals or Totals(spec.taps, 1, self._momentum)
        self._totals.add(chunk.number, 0, vectors)
        if samples:
            self._files.append(rows_file(chunk.number, self._layer))
            save_rows(self._folder / self._files[-1], samples)
        return states

    def finish(self, space: Workspace) -> dict[str, Any]:
        """The `Totals.state` of the layer's taps, and the files of their rows."""
        assert self._totals
        return {
            "totals": {name: torch.from_numpy(x) for name, x in self._totals.state().items()},
            "files": list_files(self._folder, self._files, with_times=True),
        }
