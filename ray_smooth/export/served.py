"""Runs a layer as a quantized server would: with rounded weights and activations."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ray_smooth.checkpoint.channels import view_span
from ray_smooth.export.selection import Selection
from ray_smooth.export.tensors import QuantizedModel
from ray_smooth.modeling.experts import run_experts
from ray_smooth.modeling.hooks import Find, at_logits
from ray_smooth.numbers.quantizers import KV_CACHE, Quantizer, fake_quantize
from ray_smooth.plan.site import Layer, Projection, Span
from ray_smooth.streaming.model import Form
from ray_smooth.utils.patching import replaced

Counts = dict[str, list[int]]  # by tap: its tokens, and those beyond its static range


class Overflow:
    """Counts the tokens that exceed a static range, while it is `watching`."""

    def __init__(self) -> None:
        self._counts: dict[str, Tensor] = {}
        self._watches = False

    def watching(self, *_: object) -> AbstractContextManager[None]:
        return replaced(self, "_watches", True)

    def count(self, tap: str, x: Tensor, top: float, quantizer: Quantizer) -> None:
        """A value counts once it is half a step beyond the range, where clipping starts to cost."""
        if self._watches:
            beyond = x.abs().amax(-1) > top * (1 + 0.5 / quantizer.levels.largest)
            counts = torch.stack([torch.ones_like(beyond).sum(), beyond.sum()])
            self._counts[tap] = self._counts.get(tap, 0) + counts

    def counts(self) -> Counts:
        return {tap: own.tolist() for tap, own in self._counts.items()}


def overflow_shares(counts: Counts) -> dict[str, Any] | None:
    """How often a static range was exceeded, over all taps and at the worst one."""
    if not counts:
        return None
    tokens, beyond = map(sum, zip(*counts.values(), strict=True))
    worst_share, worst = max((own[1] / max(own[0], 1), tap) for tap, own in counts.items())
    return {"share": beyond / tokens, "worst_tap": worst, "worst_share": worst_share}


def as_served(quantized: QuantizedModel, overflow: Overflow | None = None) -> Form:
    """The form of one layer that has its served weights, and rounds its activations."""
    overflow = overflow or Overflow()
    rounding = _ActivationRounding(quantized.selection, quantized.ranges, overflow)
    return Form(quantized.served, rounding.attach, overflow.watching)


@contextmanager
def served_end(quantized: QuantizedModel, projection: Projection, module: Any) -> Iterator[None]:
    """Within this, a `module` outside the layers computes as a server's does."""
    served = quantized.served_matrix(projection, lambda: module.weight.data)
    with ExitStack() as stack:
        stack.callback(setattr, module, "weight", module.weight)
        module.weight = nn.Parameter(served, requires_grad=False)
        if inputs := quantized.selection.schemes[projection.module].activations:
            hook = module.register_forward_pre_hook(lambda _, args: fake_quantize(args[0], inputs))
            stack.enter_context(hook)
        yield


class _ActivationRounding:
    """`selection` is that of one layer. A static tap without a range takes each input's own."""

    def __init__(
        self, selection: Selection, ranges: Mapping[str, float], overflow: Overflow
    ) -> None:
        self._selection, self._ranges, self._overflow = selection, ranges, overflow
        self._first = {p.tap: p.module for p in reversed(selection.projections)}  # of its readers

    def attach(self, find: Find, layer: Layer) -> ExitStack:
        schemes = self._selection.schemes
        projections = [p for p in self._selection.projections if schemes[p.module].activations]
        with ExitStack() as hooks:
            for projection in projections:
                if projection.expert is None:
                    hook = partial(self._on_input, projection)
                    module = find(layer, projection.address)
                    hooks.enter_context(module.register_forward_pre_hook(hook))
            if layer.experts and (routed := [p for p in projections if p.expert is not None]):
                module = find(layer, layer.experts.module)
                forward = partial(self._run_experts, module, routed)
                hooks.enter_context(replaced(module, "forward", forward))
            for tap in self._selection.caches:
                if tap.role == "q":
                    continue  # only some of vLLM's attention back ends round it
                module = find(layer, tap.address.module)
                if tap.address.point == "output":
                    keep = partial(self._on_output, tap.name, tap.address.span)
                    hooks.enter_context(module.register_forward_hook(keep))
                else:
                    hooks.enter_context(at_logits(module, partial(self._on_keys, tap.name)))
            return hooks.pop_all()

    def _round(self, tap: str, x: Tensor, quantizer: Quantizer) -> Tensor:
        is_static = quantizer.format.has_one_range and tap in self._ranges
        absmax = x.new_tensor(self._ranges[tap]) if is_static else None
        return fake_quantize(x.reshape(-1, x.shape[-1]), quantizer, absmax).reshape(x.shape)

    def _round_input(self, projection: Projection, x: Tensor) -> Tensor:
        quantizer = self._selection.schemes[projection.module].activations
        assert quantizer
        is_static = quantizer.granularity == "tensor" and projection.tap in self._ranges
        if is_static and projection.module == self._first[projection.tap]:
            self._overflow.count(projection.tap, x, self._ranges[projection.tap], quantizer)
        return self._round(projection.tap, x, quantizer)

    def _on_input(
        self, projection: Projection, _: Any, args: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        return self._round_input(projection, args[0]), *args[1:]

    def _on_output(self, tap: str, span: Span | None, _: Any, args: Any, output: Tensor) -> None:
        cached = view_span(output, -1, span) if span else output
        cached.copy_(self._round(tap, cached, KV_CACHE))

    def _on_keys(self, tap: str, q_BHTD: Tensor, k_BHTD: Tensor) -> Tensor:
        return self._round(tap, k_BHTD, KV_CACHE)

    def _run_experts(
        self, module: Any, projections: Sequence[Projection], x_TH: Tensor, *routing: Tensor
    ) -> Tensor:
        gate, down = projections[0], projections[-1]
        return run_experts(
            module,
            lambda routed: self._round_input(down, routed.hidden_SC),
            self._round_input(gate, x_TH),
            *routing,
        )
