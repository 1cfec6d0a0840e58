"""The transformers engine: one process runs the model, whole or layer by layer."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from ray_smooth.checkpoint.layered import LayeredWeights
from ray_smooth.checkpoint.source import Source
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.corpus.chunks import INPUT_NAMES, Chunk, runs
from ray_smooth.engines.base import Engine, EngineSpec
from ray_smooth.modeling.hooks import Modules, StopForward, attach
from ray_smooth.modeling.loading import load_config, model_class, quiet
from ray_smooth.modeling.one_layer import require_whole
from ray_smooth.plan.configs import attention_kernel
from ray_smooth.plan.site import Layer, Tap
from ray_smooth.plan.sizes import engine_memory
from ray_smooth.stats.recorder import Recorder
from ray_smooth.streaming.model import State, StreamedModel

_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_WEIGHTS_SHARE = 0.7  # of the free memory, at most


def start(spec: EngineSpec, device: torch.device) -> Engine:
    weights = Weights.open(Source(spec.model, None, trusted=spec.trusted))
    stream = spec.stream
    if stream is None:
        on_gpu = device.type == "cuda"
        free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available
        stream = engine_memory(weights.shapes, spec.dtype, 1) > _WEIGHTS_SHARE * free
    return (StreamingEngine if stream else TransformersEngine)(spec, weights, device)


class TransformersEngine:
    def __init__(self, spec: EngineSpec, weights: Weights, device: torch.device) -> None:
        self.device, self._taps = device, spec.taps
        config = load_config(spec.model, spec.trusted)
        state = {n: weights.read(n) for n in weights.dtypes} if weights.is_decoded else None
        with quiet():
            model, report = model_class(config, spec.head).from_pretrained(
                None if state else spec.model,
                state_dict=state,
                config=config,
                dtype=spec.dtype,
                attn_implementation=attention_kernel(config),
                use_kernels=False,  # or it may fetch code from the hub
                output_loading_info=True,
            )
        require_whole(report)
        self._model = model.to(device)
        self._modules = Modules(model, spec.taps[0].layer.stack, spec.base)
        self._modules.get(spec.taps[-1].layer, "").register_forward_hook(_stop)

    @torch.inference_mode()
    def run(self, chunk: Chunk, recorder: Recorder) -> None:
        with attach(self._modules.get, self._taps, recorder.feed, recorder.feed_experts):
            for inputs in _batches(chunk, recorder, self.device):
                with suppress(StopForward):
                    self._model(**inputs, use_cache=False)


class StreamingEngine:
    """Runs the model one layer at a time, and reads the weights once for each chunk."""

    def __init__(self, spec: EngineSpec, weights: Weights, device: torch.device) -> None:
        self.device, self._weights = device, weights
        dtype = getattr(torch, spec.dtype)
        layered = LayeredWeights.of(weights, spec.layers)
        self._model = StreamedModel(layered, spec.layers, spec.base, dtype, device, spec.head)
        last = spec.layers.index(spec.taps[-1].layer)
        self._taps: dict[Layer, list[Tap]] = {layer: [] for layer in spec.layers[: last + 1]}
        for tap in spec.taps:
            self._taps[tap.layer].append(tap)

    @torch.no_grad()
    def run(self, chunk: Chunk, recorder: Recorder) -> None:
        model = self._model
        states: dict[int, State] = {}
        for layer, taps in self._taps.items():
            recorder.rewind()
            with (
                model.loaded(layer, self._weights.read_layer(layer.name)),
                attach(model.modules.get, taps, recorder.feed, recorder.feed_experts),
            ):
                for number, inputs in enumerate(_batches(chunk, recorder, self.device)):
                    model.advance(layer, inputs, states.setdefault(number, {}))


def _stop(*_: Any) -> None:
    raise StopForward


def _batches(chunk: Chunk, recorder: Recorder, device: torch.device) -> Iterator[dict[str, Tensor]]:
    """Announces each batch and gives its inputs. Its sequences have one length: none is padded."""
    sizes = list(zip(*chunk.lengths.values(), strict=True))
    for size, equal in groupby(sorted(range(len(sizes)), key=sizes.__getitem__), sizes.__getitem__):
        members = list(equal)
        for run in runs([sum(size)] * len(members), _BATCH_TOKENS[device.type]):
            inputs = {}
            for stream, sequences in chunk.streams.items():
                ids_BT = torch.from_numpy(np.stack([sequences[i] for i in members[run]])).long()
                ids_BT, (count, length) = ids_BT.to(device), ids_BT.shape
                positions_T = torch.arange(length, device=device).repeat(count)
                recorder.begin_batch(stream, ids_BT.flatten(), positions_T, [length] * count)
                inputs[INPUT_NAMES[stream]] = ids_BT
            yield inputs
