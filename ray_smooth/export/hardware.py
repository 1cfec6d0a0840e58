"""Which GPUs can serve an export, and at which tensor-parallel sizes. It follows vLLM's source."""

from collections.abc import Sequence
from typing import Any

from ray_smooth.export.selection import Selection
from ray_smooth.numbers.quantizers import Scheme
from ray_smooth.plan.ranks import cuts_evenly
from ray_smooth.plan.site import Tap

_GENERATIONS = {  # by compute capability
    8.0: "Ampere (A100)",
    8.9: "Ada (L4, L40S)",
    9.0: "Hopper (H100, H200)",
    10.0: "Blackwell (B200, RTX 50)",
}
_SIZES = (1, 2, 4, 8, 16, 32)
_NONE, _WEIGHTS_ONLY, _FULL = range(3)
# The least capability whose kernels round activations of this type.
_ROUNDS_ACTIVATIONS = {"int8": 7.5, "fp8": 8.9, "nvfp4": 10.0}


def serving(selection: Selection, taps: Sequence[Tap]) -> dict[str, Any]:
    """The GPUs that run the export as it is, those that run it with unrounded activations, those
    that cannot, and the tensor-parallel sizes."""
    kinds = {(selection.schemes[p.module], p.expert is not None) for p in selection.projections}
    support = {
        name: min((_support(*kind, capability) for kind in kinds), default=_FULL)
        for capability, name in _GENERATIONS.items()
    }
    keys = {"gpus": _FULL, "weights_only": _WEIGHTS_ONLY, "unsupported": _NONE}
    found = {key: [n for n, own in support.items() if own == level] for key, level in keys.items()}
    return found | {"tensor_parallel_sizes": [n for n in _SIZES if can_cut(selection, taps, n)]}


def most_ranks(selection: Selection, taps: Sequence[Tap], limit: int) -> int:
    """An export's groups may not allow the tensor-parallel size that the original takes."""
    return next(n for n in range(limit, 0, -1) if n == 1 or can_cut(selection, taps, n))


def can_cut(selection: Selection, taps: Sequence[Tap], ranks: int) -> bool:
    """Whether each rank gets whole heads, and whole groups and blocks of each quantized matrix."""
    by_name = {tap.name: tap for tap in taps}
    for projection in selection.projections:
        tap, size = by_name[projection.tap], selection.schemes[projection.module].weights.columns
        if tap.shards is None and size and tap.width % (ranks * size):
            return False
    for tap in taps:
        for projection in selection.by_tensor.get(tap.projected_by or "", ()):
            rows = selection.schemes[projection.module].weights.rows or 1
            if ranks > 1 and tap.width * tap.replication(ranks) % (ranks * rows):
                return False
    return cuts_evenly(taps, ranks)


def _support(scheme: Scheme, routed: bool, capability: float) -> int:
    if scheme.activations is None:
        return _FULL
    if scheme.weights.type == "int4":  # only an optional kernel rounds its activations
        return _NONE if routed else _WEIGHTS_ONLY
    if scheme.weights.type == "int8" and capability >= 10:
        return _NONE
    return _FULL if capability >= _ROUNDS_ACTIVATIONS[scheme.activations.type] else _WEIGHTS_ONLY
