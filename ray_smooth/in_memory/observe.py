"""Runs the user's batches through a module, for statistics and for the gate's inputs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ray_smooth.errors import SmoothError
from ray_smooth.modeling.hooks import attach
from ray_smooth.plan.site import Layer, Tap
from ray_smooth.stats.experts import RoutedRows
from ray_smooth.stats.merge import Totals
from ray_smooth.stats.recorder import Recorder, Sampling
from ray_smooth.stats.rows import ExpertRows, Sample
from ray_smooth.stats.table import Stats
from ray_smooth.utils.patching import replaced

Batch = Tensor | Mapping[str, Any]
Call = tuple[tuple[Any, ...], dict[str, Any]]

_GATE_TOKENS = 4
_MASKS = {"source": "attention_mask", "target": "decoder_attention_mask"}


@dataclass(frozen=True)
class Observation:
    stats: Stats
    samples: dict[str, Sample]
    calls: dict[Layer, Call]  # each layer's arguments for its longest sequences

    def rows(self, tap: Tap, limit: int) -> Sample:
        name = tap.layer.experts.name if tap.layer.experts and tap.expert is not None else tap.name
        sample = self.samples.get(name) or Sample.empty(tap.width)
        if isinstance(sample, ExpertRows):
            sample = sample.of(tap.expert or 0)
        return Sample(sample.first_RC, sample.later_RC[:limit])


@torch.no_grad()
def observe(
    module: nn.Module,
    batches: Iterable[Batch],
    taps: Sequence[Tap],
    layers: Iterable[Layer],
    sampling: Sampling,
) -> Observation:
    device = next(module.parameters()).device
    # Only the module knows how it lays its tokens out, so each tap counts its own.
    apart = {t.name: replace(t, stream=t.name if t.expert is None else t.layer.name) for t in taps}
    recorder = Recorder(list(apart.values()), 1, device, sampling, {})
    calls: dict[Layer, Call] = {}
    longest: dict[Layer, int] = {}
    batch: Batch | None = None
    seen: Counter[str] = Counter()

    def announce(own: str, stream: str, tokens: int) -> Tensor | None:
        """Announces the real tokens, and returns their mask if there is one."""
        positions_T, lengths = torch.arange(1, tokens + 1, device=device), []
        mask_BT = _mask(module, batch, stream)
        if mask_BT is None or mask_BT.numel() != tokens:
            mask_BT = None
        else:
            mask_BT = mask_BT.to(device)
            positions_T = (mask_BT.cumsum(1) - 1)[mask_BT]
            lengths = [length for length in mask_BT.sum(1).tolist() if length]
        serial_T = torch.arange(len(positions_T), device=device) + seen[own]
        seen[own] += len(positions_T)
        recorder.begin_batch(own, serial_T, positions_T, lengths)
        return None if mask_BT is None else mask_BT.flatten()

    def feed(tap: Tap, x: Tensor) -> None:
        x_TC = x.reshape(-1, tap.width).to(device)
        real_T = announce(tap.name, tap.stream, len(x_TC))
        recorder.feed(apart[tap.name], x_TC if real_T is None else x_TC[real_T])

    def feed_experts(layer: Layer, routed: RoutedRows) -> None:
        hidden_SC, experts_S, tokens_S = (x.to(device) for x in vars(routed).values())
        if (real_T := announce(layer.name, "source", int(tokens_S.max()) + 1)) is not None:
            real_S = real_T[tokens_S]
            hidden_SC, experts_S = hidden_SC[real_S], experts_S[real_S]
            tokens_S = (real_T.cumsum(0) - 1)[tokens_S[real_S]]
        recorder.feed_experts(layer, RoutedRows(hidden_SC, experts_S, tokens_S))

    def keep_call(
        layer: Layer, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        length = x.shape[1] if is_transformers(module) else max(x.shape[:-1])
        if length > longest.get(layer, 0):
            calls[layer], longest[layer] = (args, dict(kwargs)), length

    def find(layer: Layer, relative: str) -> nn.Module:
        return module.get_submodule(layer.name).get_submodule(relative)

    with attach(find, taps, feed, feed_experts), ExitStack() as hooks:
        for layer in layers:
            hook = partial(keep_call, layer)
            hooks.enter_context(find(layer, "").register_forward_pre_hook(hook, with_kwargs=True))
        for batch in batches:
            _run(module, batch, device)
    if batch is None:
        raise SmoothError("batches is empty. Give at least one batch to calibrate on.")
    partial_result, samples = recorder.finish()
    if min(longest.values()) < _GATE_TOKENS:
        raise SmoothError(
            f"The gate needs one sequence of {_GATE_TOKENS} tokens or more, to check attention."
        )
    totals = Totals(list(apart.values()), 1, 0.0)
    totals.add(0, 0, partial_result)
    return Observation(totals.result(), samples, calls)


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Turn off dropout, and the fused attention kernels that hooks and float32 cannot enter."""
    kernel = module.config._attn_implementation if is_transformers(module) else None
    with ExitStack() as undo:
        for part in module.modules():
            undo.callback(setattr, part, "training", part.training)
            if hasattr(part, "onnx_trace") and hasattr(part, "q_proj"):
                # fairseq then calls its projections as modules
                undo.enter_context(replaced(part, "onnx_trace", True))
        module.eval()
        if kernel not in (None, "sdpa", "eager"):
            undo.callback(module.set_attn_implementation, kernel)
            module.set_attn_implementation("eager")
        yield


def is_transformers(module: nn.Module) -> bool:
    return hasattr(getattr(module, "config", None), "model_type")


def _run(module: nn.Module, batch: Batch, device: torch.device) -> None:
    if not isinstance(batch, Tensor | Mapping):
        raise SmoothError(
            "A batch must be a tensor of token ids or a dict of keyword arguments, "
            f"not a {type(batch).__name__}."
        )
    arguments = _arguments(module, batch)
    moved = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in arguments.items()}
    if isinstance(batch, Tensor) and not arguments:
        module(batch.to(device))
    else:
        module(**moved)


def _arguments(module: Any, batch: Batch | None) -> dict[str, Any]:
    if not is_transformers(module):
        return dict(batch) if isinstance(batch, Mapping) else {}
    arguments = (
        dict(batch) if isinstance(batch, Mapping) else {"input_ids": torch.atleast_2d(batch)}
    )
    targets = ("decoder_input_ids", "decoder_inputs_embeds", "labels")
    if module.config.is_encoder_decoder and not any(name in arguments for name in targets):
        arguments["decoder_input_ids"] = arguments.get("input_ids")
        arguments["decoder_attention_mask"] = arguments.get("attention_mask")
    return arguments | {"use_cache": False}


def _mask(module: nn.Module, batch: Batch | None, stream: str) -> Tensor | None:
    """Which tokens are real, where the module follows transformers' conventions."""
    if not is_transformers(module):
        return None
    arguments = _arguments(module, batch)
    given: Tensor | None = arguments.get(_MASKS[stream])
    if given is not None:
        return given.bool() if given.dim() == 2 else None
    if stream == "target" and (labels := arguments.get("labels")) is not None:
        return torch.as_tensor(labels != -100)
    ids = arguments.get("input_ids" if stream == "source" else "decoder_input_ids")
    return None if ids is None else torch.ones_like(ids, dtype=torch.bool)
