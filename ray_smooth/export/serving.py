"""Which GPUs can serve an export, and at which tensor-parallel sizes."""

from collections.abc import Sequence
from typing import Any

from ray_smooth.export.kernels import FULL, UNSUPPORTED, WEIGHTS_ONLY
from ray_smooth.export.selection import Selection
from ray_smooth.plan.ranks import cuts_evenly
from ray_smooth.plan.site import Tap

_GENERATIONS = {  # by compute capability
    8.0: "Ampere (A100)",
    8.9: "Ada (L4, L40S)",
    9.0: "Hopper (H100, H200)",
    10.0: "Blackwell (B200, RTX 50)",
}
_SIZES = (1, 2, 4, 8, 16, 32)


def serving(selection: Selection, taps: Sequence[Tap]) -> dict[str, Any]:
    """The GPUs that run the export as it is, those that run it with unrounded activations, those
    that cannot, and the tensor-parallel sizes."""
    support = {
        name: min(kernel.support(capability) for kernel in selection.kernels)
        for capability, name in _GENERATIONS.items()
    }
    keys = {"gpus": FULL, "weights_only": WEIGHTS_ONLY, "unsupported": UNSUPPORTED}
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
