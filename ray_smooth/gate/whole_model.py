"""The whole-model check: the smoothed, unquantized model against the original, on real text.

Three forward passes go through the layers together, so that each layer is read once:

- the reference is the original in float32;
- the baseline is the original in its stored dtype, and shows that dtype's own noise;
- the candidate is the smoothed model as it is published, in the stored dtype.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.weights import all_finite, require_finite
from ray_smooth.corpus.chunks import Corpus
from ray_smooth.errors import SmoothError
from ray_smooth.modeling.hooks import keep_all_keys
from ray_smooth.modeling.paused import PausedPass
from ray_smooth.modeling.widening import WideProducts
from ray_smooth.plan.names import may_be_infinite
from ray_smooth.plan.site import Layer
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.streaming.layered import LayeredModel
from ray_smooth.streaming.model import Form, StreamedModel, Values
from ray_smooth.streaming.states import model_inputs
from ray_smooth.streaming.walk import LoadedLayer, walk
from ray_smooth.utils.notes import note

NOISE_FACTOR = 3.0  # folded weights are rounded once more, which adds about as much noise again
_LEAST_LIMIT = 1e-4
_TIPPED_SHARE = 0.01  # of the routings may tip, beside what the noise allows


@dataclass(frozen=True)
class CheckResult:
    """An error is a token's distance from the reference's output, as a share of its size."""

    dtype: str
    tokens: int
    text: str
    error: float  # the candidate's mean
    noise: float  # the baseline's mean
    limit: float
    tipped: int  # routings in which the candidate chose other experts than the reference
    tipped_limit: int

    def failure(self) -> str | None:
        if not math.isfinite(self.error):
            return f"its outputs in {self.dtype} are not finite, while the original's are"
        if self.error > self.limit:
            return (
                f"its outputs differ from the original's by {self.error:.2g}, and the noise of "
                f"{self.dtype} allows {self.limit:.2g}"
            )
        if self.tipped > self.tipped_limit:
            return (
                f"its routers chose other experts {self.tipped} times, and the noise of "
                f"{self.dtype} allows {self.tipped_limit}"
            )
        return None


@dataclass(frozen=True)
class WholeModelCheck:
    source: LayeredModel
    text: Corpus
    folds: Mapping[Layer, SavedFolds]
    unrotated: LayeredModel | None = None  # the original, if `source` is a rotation of it

    def run(self, device: torch.device, dtype: torch.dtype | None = None) -> CheckResult:
        """Run the check by itself, in the stored dtype unless another is given."""
        wide = StreamedModel(self.source, torch.float32, device)
        with self.passes(wide, dtype) as passes:
            walk(wide, [passes])
            return passes.result()

    @contextmanager
    def passes(self, wide: StreamedModel, dtype: torch.dtype | None = None) -> Iterator["Passes"]:
        """Start the passes, for a caller that walks through a float32 model anyway."""
        first = self.source.weights[self.source.layers[0].name]
        stored = first.dtypes[max(first.dtypes, key=lambda name: math.prod(first.shapes[name]))]
        with ExitStack() as stack:
            yield Passes(
                self, wide, dtype or (stored if stored.itemsize < 4 else wide.dtype), stack
            )


class Passes:
    """The three passes, each waiting before the same layer. It is a visitor of the walk."""

    def __init__(
        self, check: WholeModelCheck, wide: StreamedModel, dtype: torch.dtype, stack: ExitStack
    ) -> None:
        self._check, self._dtype, self._device = check, dtype, wide.device
        narrow = (
            wide.twin() if dtype == wide.dtype else StreamedModel(check.source, dtype, wide.device)
        )
        self._models = [wide.twin(), narrow.twin(), narrow]
        if check.unrotated:
            dtypes = wide.dtype, dtype
            self._models[:2] = [StreamedModel(check.unrotated, one, wide.device) for one in dtypes]
        self._routings: dict[Layer, tuple[Tensor, ...]] = {}
        self._routed, self._tipped = 0, [0, 0, 0]
        chunk = check.text.chunks[0]
        inputs = model_inputs(chunk, range(len(chunk.streams["source"])), wide.device)
        self._passes = []
        for number, model in enumerate(self._models):
            # Rounding would tip an indexer's choice of keys, which the gate has checked already.
            keep_all_keys(model.model, check.text.longest)
            for layer in check.source.layers:
                if layer.experts:
                    experts = model.modules.get(layer, layer.experts.module)
                    experts.register_forward_pre_hook(partial(self._route, number, layer))
            paused = PausedPass(model.layers, partial(_forward, model.model, inputs))
            self._passes.append(stack.enter_context(closing(paused)))

    def visit(self, loaded: LoadedLayer) -> None:
        layer, tensors = loaded.layer, loaded.tensors
        folds = self._check.folds[layer].load()
        forms: list[Values] = [self._as_reference, self._as_baseline, partial(_as_published, folds)]
        original = self._models[0].read(layer) if self._check.unrotated else tensors
        sides = zip(self._models, self._passes, (original, original, tensors), forms, strict=True)
        for model, paused, own, form in sides:
            with model.loaded(layer, own, Form(form)):
                paused.run_layer(layer)

    def result(self) -> CheckResult:
        reference, baseline, candidate = (paused.output() for paused in self._passes)
        if not all_finite(reference):
            self._check.source.require_all_finite()
            raise SmoothError("The original model's outputs are not finite, even in float32.")
        if not all_finite(baseline) and self._dtype == torch.float16:
            note("The original model overflows in float16, so it is checked in bfloat16.")
            return self._check.run(self._device, torch.bfloat16)
        noise, error = (self._error(reference, outputs) for outputs in (baseline, candidate))
        if not math.isfinite(noise):
            raise SmoothError(f"The original model's outputs are not finite in {self._dtype}.")
        allowed = NOISE_FACTOR * self._tipped[1] + _TIPPED_SHARE * self._routed
        return CheckResult(
            dtype=str(self._dtype).removeprefix("torch."),
            tokens=self._check.text.tokens,
            text=self._check.text.origin,
            error=error,
            noise=noise,
            limit=max(NOISE_FACTOR * noise, _LEAST_LIMIT),
            tipped=self._tipped[2],
            tipped_limit=math.ceil(allowed),
        )

    def _as_reference(self, name: str, tensor: Tensor) -> Tensor:
        if not may_be_infinite(name):
            require_finite(name, tensor)
        return tensor

    def _as_baseline(self, name: str, tensor: Tensor) -> Tensor:
        """In float32 the baseline would be the reference, so its weights move by one last bit."""
        if self._dtype != torch.float32:
            return tensor
        return torch.nextafter(tensor.float(), torch.zeros((), dtype=torch.float32))

    def _route(self, number: int, layer: Layer, _: Any, args: tuple[Tensor, ...]) -> Any:
        """Send a token to the reference's experts where rounding has tipped it, and count that.

        One tipped token would otherwise change its whole sequence by more than any noise.
        """
        x_TH, experts_TK, weights_TK = args
        if number == 0:
            self._routings = {layer: (experts_TK, weights_TK)}
            self._routed += len(experts_TK)
            return None
        expected_TK, expected_weights_TK = self._routings[layer]
        tipped_T1 = (experts_TK.sort().values != expected_TK.sort().values).any(1, keepdim=True)
        self._tipped[number] += int(tipped_T1.sum())
        return (
            x_TH,
            torch.where(tipped_T1, expected_TK, experts_TK),
            torch.where(tipped_T1, expected_weights_TK.to(weights_TK.dtype), weights_TK),
        )

    def _error(self, reference_BTV: Tensor, found_BTV: Tensor) -> float:
        """The mean of ‖found - reference‖ / ‖reference‖ over the tokens."""
        errors = []
        for reference_TV, found_TV in zip(reference_BTV, found_BTV, strict=True):
            sides = [found_TV.float() - reference_TV, reference_TV]
            if self._check.source.head:  # a shift of all the logits changes no prediction
                sides = [side - side.mean(-1, keepdim=True) for side in sides]
            distance_T, size_T = (side.norm(dim=-1) for side in sides)
            errors.append(distance_T / size_T.clamp(min=1e-30))
        return float(torch.stack(errors).mean())


def _as_published(folds: Folds, name: str, tensor: Tensor) -> Tensor:
    return folds.apply(name, tensor).to(tensor.dtype) if name in folds.edits else tensor


def _forward(model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    with torch.no_grad(), WideProducts():
        return model(**inputs, use_cache=False)[0]
