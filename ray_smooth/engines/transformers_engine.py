"""The transformers engine: one process runs the model, whole or layer by layer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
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
from ray_smooth.modeling.sight import with_pixels
from ray_smooth.modeling.widening import narrow_norms
from ray_smooth.plan.configs import attention_kernel
from ray_smooth.plan.site import Layer, Tap
from ray_smooth.plan.sizes import BATCH_TOKENS, fits_whole
from ray_smooth.stats.recorder import Recorder
from ray_smooth.streaming.layered import LayeredModel
from ray_smooth.streaming.model import Form, StreamedModel
from ray_smooth.streaming.states import Batch, model_inputs
from ray_smooth.streaming.walk import Forward, LoadedLayer, walk
from ray_smooth.utils.devices import kind_of


def start(spec: EngineSpec, device: torch.device) -> Engine:
    weights = Weights.open(Source(spec.model, None, trusted=spec.trusted))
    stream = not has_room(spec, weights, device) if spec.stream is None else spec.stream
    return (StreamingEngine if stream else TransformersEngine)(spec, weights, device)


def has_room(spec: EngineSpec, weights: Weights, device: torch.device) -> bool:
    """The model fits the device, but others may have taken its memory."""
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available
    return fits_whole(weights.shapes, spec.dtype, free)


def load_whole(spec: EngineSpec, weights: Weights, device: torch.device) -> Any:
    config = load_config(spec.model, spec.trusted)
    # Decoded tensors wait on the host, since loading them takes their room again.
    weights = weights.on(device)
    state = {n: weights.read(n).cpu() for n in weights.dtypes} if weights.is_decoded else None
    with quiet():
        model, report = model_class(config, spec.head).from_pretrained(
            None if state else spec.model,
            state_dict=state,
            device_map=None if device.type == "cpu" else device,
            config=config,
            dtype=spec.dtype,
            attn_implementation=attention_kernel(config),
            use_kernels=False,  # or it may fetch code from the hub
            output_loading_info=True,
        )
    require_whole(report)
    narrow_norms(model)
    return model.to(device)


class TransformersEngine:
    def __init__(self, spec: EngineSpec, weights: Weights, device: torch.device) -> None:
        self.device, self._taps = device, spec.taps
        self._spec = spec
        self._model = model = load_whole(spec, weights, device)
        self._modules = Modules(model, spec.taps[0].layer.stack, spec.base)
        self._modules.get(spec.taps[-1].layer, "").register_forward_hook(_stop)

    @torch.inference_mode()
    def run(self, chunk: Chunk, recorder: Recorder) -> None:
        spec = self._spec
        hooks = attach(self._modules.get, self._taps, recorder.feed, recorder.feed_experts)
        with hooks, _announcing(self._model, recorder):
            for batch in batches(chunk, self.device):
                inputs = with_pixels(batch, spec.model, spec.trusted, getattr(torch, spec.dtype))
                with suppress(StopForward):
                    self._model(**inputs, use_cache=False)


class StreamingEngine:
    """Runs one layer at a time in one process, and so reads the weights once for each chunk."""

    def __init__(self, spec: EngineSpec, weights: Weights, device: torch.device) -> None:
        self.device, self._taps, dtype = device, spec.taps, getattr(torch, spec.dtype)
        layered = LayeredModel.of(weights, spec.layers, spec.base, spec.head)
        self._model = StreamedModel(layered, dtype, device)

    def run(self, chunk: Chunk, recorder: Recorder) -> None:
        def form(loaded: LoadedLayer) -> Form:
            taps = [tap for tap in self._taps if tap.layer.name == loaded.layer.name]
            return observed(self._model.model, taps, recorder)

        forward = Forward(batches(chunk, self.device), form)
        walk(self._model, [forward], last=self._taps[-1].layer)


def observed(model: nn.Module, taps: Sequence[Tap], recorder: Recorder) -> Form:
    """The form of a streamed layer that feeds these taps of its own to the recorder."""
    routed = [tap.layer for tap in taps if tap.expert is not None]

    @contextmanager
    def watch(find: Find, _: Layer) -> Iterator[None]:
        recorder.rewind()
        others = [tap for tap in taps if tap.expert is None]
        with (
            attach(find, others, recorder.feed, recorder.feed_experts),
            _announcing(model, recorder),
        ):
            yield

    return Form(watch=watch, look=partial(recorder.feed_experts, routed[0]) if routed else None)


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


def batches(chunk: Chunk, device: torch.device) -> list[Batch]:
    """A batch's sequences have one length, so none is padded."""
    sizes = list(zip(*chunk.lengths.values(), strict=True))
    found = [model_inputs(chunk, [number], device) for number in chunk.pictures]
    texts = (number for number in range(len(sizes)) if number not in chunk.pictures)
    for size, equal in groupby(sorted(texts, key=sizes.__getitem__), sizes.__getitem__):
        members = list(equal)
        for run in runs([sum(size)] * len(members), BATCH_TOKENS[kind_of(device)]):
            found.append(model_inputs(chunk, members[run], device))
    return found
