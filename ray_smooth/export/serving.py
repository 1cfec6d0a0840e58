"""What it takes to serve an export: which server, on which GPUs, with which arguments and ranks."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ray_smooth.engines.base import ServedExport
from ray_smooth.export.kernels import FINER, FULL, UNSUPPORTED, Kernel, Runs
from ray_smooth.export.selection import Selection
from ray_smooth.numbers.packing import MXFP4_PAIRS
from ray_smooth.plan.names import is_shared_expert
from ray_smooth.plan.ranks import cuts_evenly
from ray_smooth.plan.servers import sglang_reads_mxfp4_experts
from ray_smooth.plan.site import Tap

_GENERATIONS = {  # by compute capability
    8.0: "Ampere (A100)",
    8.9: "Ada (L4, L40S)",
    9.0: "Hopper (H100, H200)",
    10.0: "Blackwell (B200, RTX 50)",
}
_SIZES = (1, 2, 4, 8, 16, 32)
_UNROUNDED = "marlin"  # vLLM's back end that rounds no activation, in any linear layer


def serving(selection: Selection, taps: Sequence[Tap], config: Any) -> dict[str, Any]:
    """vLLM's GPUs and the tensor-parallel sizes, and under `sglang` its GPUs or its `refusal`."""
    found = _by_gpu(selection, partial(_in_vllm, _linear_backend(selection)))
    found["tensor_parallel_sizes"] = [n for n in _SIZES if can_cut(selection, taps, n)]
    if refusal := _sglang_refusal(selection, config):
        return found | {"sglang": {"refusal": refusal}}
    return found | {"sglang": _by_gpu(selection, lambda kernel: kernel.sglang)}


def vllm_needs(selection: Selection) -> ServedExport:
    backend = _linear_backend(selection)
    dtype = next(filter(None, (kernel.dtype for kernel in selection.kernels)), None)
    lows, highs = zip(*(kernel.vllm.gpus for kernel in selection.kernels), strict=True)
    # Strict mode would refuse a back end that leaves MXFP4's activations alone.
    strict_on = (0, 0) if backend == _UNROUNDED else (max(lows), min(highs))
    return ServedExport(backend, dtype, strict_on)


def shared_experts_differ(selection: Selection) -> bool:
    """Whether a layer's shared expert has another scheme than its routed ones.

    SGLang would then load it as one of those, unless it is told not to.
    """
    schemes, every = selection.schemes, (*selection.projections, *selection.ignored)
    routed = {p.layer: schemes.get(p.module) for p in every if p.expert is not None}
    shared = (p for p in every if p.layer in routed and is_shared_expert(p.module))
    return any(str(schemes.get(p.module)) != str(routed[p.layer]) for p in shared)


def _linear_backend(selection: Selection) -> str | None:
    """Of two, the one that rounds less, so that no module loses more than was evaluated."""
    needed = {kernel.linear_backend for kernel in selection.kernels} - {None}
    return _UNROUNDED if _UNROUNDED in needed else next(iter(needed), None)


def _in_vllm(backend: str | None, kernel: Kernel) -> Runs:
    if kernel.activations and not kernel.routed and backend == _UNROUNDED:
        return (
            Runs((0, 0)) if kernel.vllm.elsewhere == FINER or kernel.linear_backend else kernel.vllm
        )
    return kernel.vllm


def _by_gpu(selection: Selection, runs: Callable[[Kernel], Runs | None]) -> dict[str, Any]:
    """The GPUs that compute what is evaluated, those that round activations less, and the rest."""
    every = [own for kernel in selection.kernels if (own := runs(kernel))]
    support = {name: min(own.support(gpu) for own in every) for gpu, name in _GENERATIONS.items()}
    keys = {"gpus": FULL, "weights_only": FINER, "unsupported": UNSUPPORTED}
    return {key: [n for n, own in support.items() if own == level] for key, level in keys.items()}


def _sglang_refusal(selection: Selection, config: Any) -> str | None:
    if config.is_encoder_decoder:
        return "it has no class for this encoder-decoder"
    packings = {scheme.weights.format.packing.name for scheme in selection.schemes.values()}
    kinds = {
        (selection.schemes[p.module], p.expert is None, p.absorbed, p.outer): p
        for p in selection.projections
    }
    for (scheme, *_), projection in kinds.items():
        kernel = selection.kernel(projection)
        assert kernel
        if projection.is_biased_expert:
            return "it does not know vLLM's names for experts with biases"
        if projection.outer == "embedding":
            return "it takes no quantized embedding"
        if projection.outer == "tower":
            return "its towers have other names, which the config's patterns do not cover"
        if not kernel.sglang:
            modules = "experts" if kernel.routed else "dense layers"
            return f"it has no kernel for {modules} with {scheme}"
        if projection.absorbed and not kernel.absorbs:
            return f"it would round {projection.module} again, or misread it"
        if kernel.routed and scheme.weights.format.steps.rounds_products and len(packings) > 1:
            return "it takes experts in w4afp8 only beside layers in w4a16 or w8a16"
        is_mxfp4 = scheme.weights.format.packing == MXFP4_PAIRS
        if kernel.routed and is_mxfp4 and not sglang_reads_mxfp4_experts(config):
            return "its class for this family does not read experts in MXFP4"
    return None


def most_ranks(selection: Selection, taps: Sequence[Tap], limit: int) -> int:
    """An export's groups may not allow the tensor-parallel size that the original takes."""
    return next(n for n in range(limit, 0, -1) if n == 1 or can_cut(selection, taps, n))


def can_cut(selection: Selection, taps: Sequence[Tap], ranks: int) -> bool:
    """Whether each rank gets whole heads, and whole groups and blocks of each quantized matrix."""
    by_name = {tap.name: tap for tap in taps}
    for projection in (p for p in selection.projections if not p.outer):
        tap, size = by_name[projection.tap], selection.schemes[projection.module].weights.columns
        if tap.shards is None and size:
            kernel = selection.kernel(projection)
            if tap.width % (ranks * math.lcm(size, kernel.multiple if kernel else 1)):
                return False
    for tap in taps:
        for projection in selection.by_tensor.get(tap.projected_by or "", ()):
            rows, kernel = selection.format(projection).rows or 1, selection.kernel(projection)
            rows = math.lcm(rows, kernel.multiple if kernel else 1)
            if ranks > 1 and tap.width * tap.replication(ranks) % (ranks * rows):
                return False
    return cuts_evenly(taps, ranks)
