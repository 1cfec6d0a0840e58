"""The transformers engine: one process runs the model, whole or layer by layer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from itertools import groupby
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ray_smooth.checkpoint.source import Source
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.corpus.chunks import INPUT_NAMES, Chunk, runs
from ray_smooth.engines.base import Engine, EngineSpec
from ray_smooth.modeling.hooks import Find, Modules, StopForward, attach
from ray_smooth.modeling.loading import load_config, model_class, quiet
from ray_smooth.modeling.one_layer import require_whole
from ray_smooth.modeling.widening import narrow_norms
from ray_smooth.plan.configs import attention_kernel
from ray_smooth.plan.site import Layer
from ray_smooth.plan.sizes import engine_memory
from ray_smooth.stats.recorder import Recorder
from ray_smooth.streaming.layered import LayeredModel
from ray_smooth.streaming.model import Form, StreamedModel
from ray_smooth.streaming.states import Batch, model_inputs
from ray_smooth.streaming.walk import Forward, walk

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
        narrow_norms(model)
        self._model = model.to(device)
        self._modules = Modules(model, spec.taps[0].layer.stack, spec.base)
        self._modules.get(spec.taps[-1].layer, "").register_forward_hook(_stop)

    @torch.inference_mode()
    def run(self, chunk: Chunk, recorder: Recorder) -> None:
        hooks = attach(self._modules.get, self._taps, recorder.feed, recorder.feed_experts)
        with hooks, _announcing(self._model, recorder):
            for inputs in _batches(chunk, self.device):
                with suppress(StopForward):
                    self._model(**inputs, use_cache=False)


class StreamingEngine:
    """Runs the model one layer at a time, and reads the weights once for each chunk."""

    def __init__(self, spec: EngineSpec, weights: Weights, device: torch.device) -> None:
        self.device, self._taps, dtype = device, spec.taps, getattr(torch, spec.dtype)
        layered = LayeredModel.of(weights, spec.layers, spec.base, spec.head)
        self._model = StreamedModel(layered, dtype, device, groups_experts=False)

    def run(self, chunk: Chunk, recorder: Recorder) -> None:
        def observe(find: Find, layer: Layer) -> AbstractContextManager[object]:
            recorder.rewind()
            taps = [tap for tap in self._taps if tap.layer.name == layer.name]
            return attach(find, taps, recorder.feed, recorder.feed_experts)

        forward = Forward(list(_batches(chunk, self.device)), lambda _: Form(hooks=observe))
        with _announcing(self._model.model, recorder):
            walk(self._model, [forward], last=self._taps[-1].layer)


def _stop(*_: Any) -> None:
    raise StopForward


def _announcing(model: nn.Module, recorder: Recorder) -> RemovableHandle:
    """Within this, the recorder is told of each batch that the model is given."""

    def announce(_: nn.Module, args: Any, inputs: dict[str, Any]) -> None:
        for stream, name in INPUT_NAMES.items():
            if name in inputs:
                count, length = inputs[name].shape
                positions_T = torch.arange(length, device=inputs[name].device).repeat(count)
                recorder.begin_batch(stream, inputs[name].flatten(), positions_T, [length] * count)

    return model.register_forward_pre_hook(announce, with_kwargs=True)


def _batches(chunk: Chunk, device: torch.device) -> Iterator[Batch]:
    """A batch's sequences have one length, so none is padded."""
    sizes = list(zip(*chunk.lengths.values(), strict=True))
    for size, equal in groupby(sorted(range(len(sizes)), key=sizes.__getitem__), sizes.__getitem__):
        members = list(equal)
        for run in runs([sum(size)] * len(members), _BATCH_TOKENS[device.type]):
            yield model_inputs(chunk, members[run], device)
