"""The gate: runs a layer before and after its folds, through the model's own module.

It takes nothing from the sites but their result, so a wrong site table cannot hide from it.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ray_smooth.checkpoint.channels import pool
from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.weights import all_finite
from ray_smooth.errors import GateError
from ray_smooth.modeling.widening import WideProducts
from ray_smooth.plan.site import Layer
from ray_smooth.utils.patching import replaced

TOLERANCE = 1e-4
LAYER, ROUTER, EXPERTS, RANKING = "layer", "router", "experts", "ranking"

_NAMED = 4
_EXPERT_TOKENS = 16
_EXPONENT = 10  # random scales lie within 2^±10
_OFFSET_EXPONENT = 4  # a norm of 1 + w would lose too many bits at that
_CURE = (
    "A fold does not fit this model: check its architecture file, or leave the applier out with "
    "smooth.skip_appliers."
)

Outputs = Mapping[str, Tensor]
Run = Callable[[Folds, torch.dtype], Outputs]  # runs the layer with these folds, in this dtype


def check(
    name: str, run: Run, folds: Folds, stored: Collection[torch.dtype], stress: bool
) -> dict[str, float]:
    """Raise unless the folds keep what a layer computes, and return each output's error.

    With `stress`, the same sites must also be exact under random scales.
    """
    before = cache(partial(run, Folds()))
    found = compare(name, before, partial(run, folds), "smoothing changes", _CURE)
    if stress:
        what = "with scales large enough to reach any clamp, the folds change"
        compare(name, before, partial(run, at_random(folds)), what, _CURE)
    # The other dtypes have float32's range.
    if torch.float16 in stored:
        with WideProducts():
            for output, values in run(folds, torch.float16).items():
                if not all_finite(values) and all_finite(before(torch.float16)[output]):
                    raise GateError(
                        f"The gate failed: once smoothed, {name} overflows float16 at {output}. "
                        "Lower smooth.alpha, or store the model in bfloat16."
                    )
    return found


def errors(before: Outputs, after: Outputs) -> dict[str, float]:
    return {output: _error(values, after[output]) for output, values in before.items()}


def failures(found: Mapping[str, float]) -> dict[str, float]:
    return {output: error for output, error in found.items() if not error <= TOLERANCE}


def compare(
    name: str,
    before: Callable[[torch.dtype], Outputs],
    after: Callable[[torch.dtype], Outputs],
    what: str,
    cure: str,
) -> dict[str, float]:
    """Each output's error. Raises above the limit, saying `what` the change does and its `cure`."""
    # Very large attention logits magnify float32's own rounding. A wrong fold fails in both.
    for dtype in (torch.float32, torch.float64):
        found = errors(before(dtype), after(dtype))
        if not (failed := failures(found)):
            return found
    # A router's or an indexer's ranking has no name in the model, so modules come first.
    outputs = sorted(failed, key=lambda output: output.startswith(f"{RANKING}."))
    named = [f"{failed[output]:.2g} at {output}" for output in outputs]
    places = ", ".join(named[:_NAMED])
    if len(named) > _NAMED:
        places += f" and {len(named) - _NAMED} more"
    raise GateError(
        f"The gate failed: {what} what {name} computes, by {places} (the limit is "
        f"{TOLERANCE:g}). {cure}"
    )


def at_random(folds: Folds) -> Folds:
    """The same sites with random powers of two as scales, which an exact fold also survives."""
    random, stressed = torch.Generator().manual_seed(0), Folds()
    for site in folds.sites:
        most = _OFFSET_EXPONENT if any(part.offset for part in site.slices) else _EXPONENT
        exponents = torch.randint(-most, most + 1, folds.scales[site.name].shape, generator=random)
        stressed.add(site, pool(exponents, site.ties, "max").float().exp2())
    return stressed


def worst(errors: Mapping[str, float]) -> dict[str, float]:
    """The largest error at each output, with all the experts as one, and so on."""
    merged: dict[str, float] = {}
    for output, error in errors.items():
        kind, _, numbers = output.partition(".")
        is_one_of_many = kind in (EXPERTS, ROUTER, RANKING) and numbers[:1].isdigit()
        name = kind if is_one_of_many else output
        merged[name] = max(merged.get(name, 0.0), error)
    return merged


@torch.no_grad()
def observe(
    module: nn.Module, layer: Layer, call: Callable[[], object], first_expert: int = 0
) -> Outputs:
    """The outputs of the layer, its blocks, its router and each of its experts, during `call`.

    Also the scores that it ranks, as an indexer does. A short input may hide their effect.
    """
    seen: dict[str, Tensor] = {}

    def keep(name: str, _: nn.Module, args: Any, output: Any) -> None:
        seen[name] = (output[0] if isinstance(output, tuple | list) else output).clone()

    watched = {**{name: module.get_submodule(name) for name in layer.outputs}, LAYER: module}
    wanted = [*watched]
    with ExitStack() as hooks:
        for name, part in watched.items():
            hooks.enter_context(part.register_forward_hook(partial(keep, name)))
        if layer.experts:
            experts = module.get_submodule(layer.experts.module)
            router = module.get_submodule(layer.experts.router)
            count = len(router.get_parameter("weight"))
            numbers = range(first_expert, first_expert + count)
            if layer.experts.weighs_input:
                hooks.enter_context(router.register_forward_hook(partial(_route_to_all, seen)))
                hooks.enter_context(
                    experts.register_forward_hook(partial(_keep_each, numbers, seen))
                )
            else:
                alone = partial(_each_alone, experts.forward, numbers, seen)
                hooks.enter_context(replaced(experts, "forward", alone))
                hooks.enter_context(
                    router.register_forward_hook(partial(_keep_logits, count, seen))
                )
            wanted += [ROUTER, f"{EXPERTS}.{first_expert}"]
        with _Rankings(seen):
            call()
    if silent := [name for name in wanted if name not in seen]:
        raise GateError(f"The gate cannot check {silent[0]}, because the model does not call it.")
    return seen


class _Rankings(TorchFunctionMode):
    """Keeps the input of each top-k, with 0 in place of what is masked."""

    def __init__(self, seen: dict[str, Tensor]) -> None:
        super().__init__()
        self._seen, self._count = seen, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, Tensor.topk) and args and args[0].is_floating_point():
            scores = torch.atleast_2d(args[0])
            masked = scores.abs() > torch.finfo(torch.float32).max / 4
            self._seen[f"{RANKING}.{self._count}"] = scores.masked_fill(masked, 0)
            self._count += 1
        return func(*args, **(kwargs or {}))


def _keep_logits(count: int, seen: dict[str, Tensor], _: Any, args: Any, output: Any) -> None:
    parts = output if isinstance(output, tuple) else (output,)
    if logits := [x for x in parts if x.is_floating_point() and x.shape[-1] == count]:
        seen[ROUTER] = logits[0].clone()


def _route_to_all(seen: dict[str, Tensor], _: Any, args: Any, output: Any) -> Any:
    """For Llama 4's router, which gives a score for every expert, and then its logits."""
    scores_TE, logits_TE = output
    seen[ROUTER] = logits_TE.clone()
    return torch.ones_like(scores_TE), logits_TE


def _keep_each(numbers: range, seen: dict[str, Tensor], _: Any, args: Any, y_SH: Tensor) -> None:
    seen |= {f"{EXPERTS}.{n}": y for n, y in zip(numbers, y_SH.chunk(len(numbers)), strict=True)}


def _each_alone(
    forward: Callable[..., Tensor],
    numbers: range,
    seen: dict[str, Tensor],
    x_TH: Tensor,
    experts_TK: Tensor,
    weights_TK: Tensor,
) -> Tensor:
    """Give every expert the same tokens. The layer then goes on with a fixed routing.

    Rounding may tip a near tie between two experts, so the router is judged by its logits.
    """
    some_TH, count = x_TH[:: max(len(x_TH) // _EXPERT_TOKENS, 1)], len(numbers)
    all_S1 = torch.arange(count, device=x_TH.device).repeat_interleave(len(some_TH))[:, None]
    y_SH = forward(some_TH.repeat(count, 1), all_S1, torch.ones_like(all_S1, dtype=x_TH.dtype))
    _keep_each(numbers, seen, None, None, y_SH)
    fixed_T1 = torch.arange(len(x_TH), device=x_TH.device)[:, None] % count
    return forward(x_TH, fixed_T1, torch.ones_like(fixed_T1, dtype=x_TH.dtype))


def _error(before: Tensor, after: Tensor) -> float:
    """The worst channel's relative error, so that a large channel cannot hide a small one."""
    before_TC, after_TC = (x.double().flatten(0, -2) for x in (before, after))
    size_C = before_TC.square().sum(0).sqrt()
    size_C = torch.maximum(size_C, size_C.median()).clamp(min=1e-30)
    return float(((after_TC - before_TC).square().sum(0).sqrt() / size_C).max())
