"""What a stage does to a layer on a worker, and what that worker offers it."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.holding import Holder
from ray_smooth.checkpoint.shards import Held, Shards
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.plan.site import Layer
from ray_smooth.streaming.layered import LayeredModel
from ray_smooth.streaming.model import StreamedModel
from ray_smooth.streaming.tensors import LayerTensors
from ray_smooth.streaming.walk import LoadedLayer
from ray_smooth.utils.devices import CPU
from ray_smooth.utils.process import return_freed_memory


class Visit(ABC):
    """One stage's work on one layer, or on a few. It carries no more of the model than that."""

    @abstractmethod
    def reads(self) -> Sequence[Shards]:
        """The tensors that the worker should hold for it."""

    def advance(self, space: "Workspace", lane: str, state: Any) -> Any:
        """Take what the layer before passed on in this lane, and return what the next one gets.

        The first layer gets None. Only a stage that names lanes needs this.
        """
        raise NotImplementedError

    @abstractmethod
    def finish(self, space: "Workspace") -> Any:
        """Do all that no other layer waits for. Its result holds only plain values and tensors."""


class Workspace:
    """One worker's device and models for a whole walk, and the tensors of its present task."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._holder = device, Holder(device)
        self._ends: dict[object, dict[str, Tensor]] = {}
        self._models: dict[object, StreamedModel] = {}
        self._tensors: dict[object, LayerTensors] = {}
        self._held: Held = {}
        self.folds: Folds | None = None  # what a search in this task has found

    def begin(self, reads: Iterable[Shards], following: Iterable[Shards]) -> None:
        """Hold a task's tensors, and start to read those of this worker's next."""
        self._held, self.folds = {}, None
        self.drop_decoded()
        if self.device != CPU:
            gc.collect()  # a model's modules refer to each other, and would keep their tensors
        self._held = self._holder.hold(reads)
        self._holder.read_ahead(following)

    def drop_decoded(self) -> None:
        self._tensors.clear()
        return_freed_memory()

    def weights(self, weights: Weights) -> Weights:
        """The same tensors, from what is held, on the device."""
        return weights.on(self.device, self._held)

    def model(self, source: LayeredModel, dtype: torch.dtype, twin: int = 0) -> StreamedModel:
        """Each `twin` is another shell, which shares the tensors outside the layers."""
        folder = source.ends.folder
        if folder not in self._ends:
            self._ends[folder] = source.read_ends(self.device)
        if (key := (folder, dtype, twin)) not in self._models:
            self._models[key] = (
                self.model(source, dtype).twin()
                if twin
                else StreamedModel(source, dtype, self.device, self._ends[folder])
            )
        return self._models[key]

    def tensors(self, source: LayeredModel, layer: Layer) -> LayerTensors:
        if (key := (source.ends.folder, layer)) not in self._tensors:
            weights = self.weights(source.weights[layer.name])
            self._tensors[key] = LayerTensors.to_run(weights, layer)
        return self._tensors[key]

    def loaded(self, source: LayeredModel, layer: Layer, dtype: torch.dtype) -> LoadedLayer:
        return LoadedLayer(self.model(source, dtype), layer, self.tensors(source, layer))
