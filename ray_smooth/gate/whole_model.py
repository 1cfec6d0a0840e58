"""The whole-model check: the smoothed, unquantized model against the original, on real text.

Three forward passes go through the layers together, so that each layer is read once:

- the reference is the original in float32;
- the baseline is the original in its stored dtype, and shows that dtype's own noise;
- the candidate is the smoothed model as it is published, in the stored dtype.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.weights import all_finite, require_finite
from ray_smooth.corpus.chunks import Corpus
from ray_smooth.errors import SmoothError
from ray_smooth.modeling.hooks import keep_all_keys
from ray_smooth.modeling.paused import PausedPass
from ray_smooth.modeling.replayed import ReplayedPass
from ray_smooth.modeling.widening import WideProducts
from ray_smooth.plan.names import may_be_infinite
from ray_smooth.plan.site import Layer
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.streaming.layered import LayeredModel
from ray_smooth.streaming.model import Form, Values
from ray_smooth.streaming.states import model_inputs
from ray_smooth.streaming.workspace import Visit, Workspace

Pass = PausedPass | ReplayedPass
Forward = Callable[[], Tensor]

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

    def only(self, layer: Layer) -> Self:
        """For a task that runs this one layer."""
        source, unrotated = self.source.only(layer), self.unrotated and self.unrotated.only(layer)
        return replace(self, source=source, folds={layer: self.folds[layer]}, unrotated=unrotated)

    def stored_dtype(self) -> torch.dtype:
        """That of the first layer's largest tensor, or float32 if it is wider."""
        first = self.source.weights[self.source.layers[0].name]
        stored = first.dtypes[max(first.dtypes, key=lambda name: math.prod(first.shapes[name]))]
        return stored if stored.itemsize < 4 else torch.float32

    def run(self, dtype: torch.dtype, device: torch.device) -> CheckResult | None:
        """Run the whole check in this process. None means that the original overflows `dtype`."""
        space = Workspace(device)
        with ExitStack() as stack:

            def paused(_: int, layers: Mapping[Layer, nn.Module], forward: Forward) -> PausedPass:
                return stack.enter_context(closing(PausedPass(layers, forward)))

            passes = Passes(self, dtype, space, stack, paused, Tipping())
            for layer in self.source.layers:
                space.begin(self.reads(layer), ())
                passes.run_layer(layer)
            return passes.result()

    def reads(self, layer: Layer) -> list[Shards]:
        return [one.weights[layer.name].shards for one in (self.source, self.unrotated) if one]


@dataclass
class Tipping:
    """How many routings there were, and in how many the two narrow passes chose other experts."""

    routed: int = 0
    baseline: int = 0
    candidate: int = 0


class LayerCheck(Visit):
    """The check as a walk. Its one lane carries all that the earlier layers have done."""

    def __init__(self, check: WholeModelCheck, dtype: torch.dtype, layer: Layer) -> None:
        self._check, self._dtype, self._layer = check.only(layer), dtype, layer
        self._result: CheckResult | None = None

    def reads(self) -> Sequence[Shards]:
        return self._check.reads(self._layer)

    def advance(self, space: Workspace, lane: str, state: Any) -> Any:
        histories, counts = state or ([[], [], []], ())
        tipping, replayed = Tipping(*counts), []

        def replay(number: int, layers: Mapping[Layer, nn.Module], forward: Forward) -> Pass:
            replayed.append(ReplayedPass(layers, forward, space.device, histories[number]))
            return replayed[-1]

        with ExitStack() as stack:
            passes = Passes(self._check, self._dtype, space, stack, replay, tipping)
            passes.run_layer(self._layer)
            if self._layer == self._check.source.layers[-1]:
                self._result = passes.result()
        return [one.history for one in replayed], astuple(tipping)

    def finish(self, space: Workspace) -> dict[str, Any] | None:
        """The last layer gives the `CheckResult`, unless the original overflows."""
        return asdict(self._result) if self._result else None


class Passes:
    """The three passes, each before the same layer. `start` makes one, given its number."""

    def __init__(
        self,
        check: WholeModelCheck,
        dtype: torch.dtype,
        space: Workspace,
        stack: ExitStack,
        start: Callable[[int, Mapping[Layer, nn.Module], Forward], Pass],
        tipping: Tipping,
    ) -> None:
        self._check, self._dtype, self._space, self._tipping = check, dtype, space, tipping
        original = check.unrotated or check.source
        self._sources = original, original, check.source
        sides = zip(self._sources, (torch.float32, dtype, dtype), strict=True)
        self._models = [space.model(*side, twin) for twin, side in enumerate(sides, 1)]
        self._routings: dict[Layer, tuple[Tensor, ...]] = {}
        chunk = check.text.chunks[0]
        inputs = model_inputs(chunk, range(len(chunk.streams["source"])), space.device)
        self._passes = []
        for number, model in enumerate(self._models):
            # Rounding would tip an indexer's choice of keys, which the gate has checked already.
            keep_all_keys(model.model, check.text.longest)
            for layer in check.source.layers:
                if layer.experts:
                    experts = model.modules.get(layer, layer.experts.module)
                    route = partial(self._route, number, layer)
                    stack.enter_context(experts.register_forward_pre_hook(route))
            self._passes.append(start(number, model.layers, partial(_forward, model.model, inputs)))

    def run_layer(self, layer: Layer) -> None:
        folds = self._check.folds[layer].load(self._space.device)
        forms: list[Values] = [self._as_reference, self._as_baseline, partial(_as_published, folds)]
        sides = zip(self._models, self._passes, self._sources, forms, strict=True)
        for model, own, source, form in sides:
            with model.loaded(layer, self._space.tensors(source, layer), Form(form)):
                own.run_layer(layer)

    def result(self) -> CheckResult | None:
        reference, baseline, candidate = (own.output() for own in self._passes)
        if not all_finite(reference):
            self._check.source.require_all_finite()
            raise SmoothError("The original model's outputs are not finite, even in float32.")
        if not all_finite(baseline) and self._dtype == torch.float16:
            return None
        noise, error = (self._error(reference, outputs) for outputs in (baseline, candidate))
        if not math.isfinite(noise):
            raise SmoothError(f"The original model's outputs are not finite in {self._dtype}.")
        allowed = NOISE_FACTOR * self._tipping.baseline + _TIPPED_SHARE * self._tipping.routed
        return CheckResult(
            dtype=str(self._dtype).removeprefix("torch."),
            tokens=self._check.text.tokens,
            text=self._check.text.origin,
            error=error,
            noise=noise,
            limit=max(NOISE_FACTOR * noise, _LEAST_LIMIT),
            tipped=self._tipping.candidate,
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
        return torch.nextafter(tensor.float(), tensor.new_zeros((), dtype=torch.float32))

    def _route(self, number: int, layer: Layer, _: Any, args: tuple[Tensor, ...]) -> Any:
        """Send a token to the reference's experts where rounding has tipped it, and count that.

        One tipped token would otherwise change its whole sequence by more than any noise.
        """
        x_TH, experts_TK, weights_TK = args
        if number == 0:
            self._routings = {layer: (experts_TK, weights_TK)}
            self._tipping.routed += len(experts_TK)
            return None
        expected_TK, expected_weights_TK = self._routings[layer]
        tipped_T1 = (experts_TK.sort().values != expected_TK.sort().values).any(1, keepdim=True)
        if number == 1:
            self._tipping.baseline += int(tipped_T1.sum())
        else:
            self._tipping.candidate += int(tipped_T1.sum())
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
