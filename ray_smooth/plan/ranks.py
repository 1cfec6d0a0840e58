"""Checks that tensor parallelism can cut a model evenly."""

from collections.abc import Sequence

from ray_smooth.errors import SmoothError
from ray_smooth.plan.site import Tap


def check_ranks(taps: Sequence[Tap], ranks: int) -> None:
    """Refuse a tensor-parallel size that cannot cut the heads and the MLP evenly."""
    for tap in sorted(taps, key=lambda tap: tap.shards is None):
        if not _divides(tap, ranks):
            kind = "attention" if tap.role == "q" else "KV"
            what = (
                f"{tap.shards} {kind} heads"
                if tap.shards
                else f"{tap.width} channels of {tap.name}"
            )
            sizes = [n for n in range(1, 65) if cuts_evenly(taps, n)]
            raise SmoothError(
                f"engine.tensor_parallel_size={ranks} does not divide the model's {what}. "
                f"Use one of: {', '.join(map(str, sizes))}."
            )


def cuts_evenly(taps: Sequence[Tap], ranks: int) -> bool:
    return all(_divides(tap, ranks) for tap in taps)


def _divides(tap: Tap, ranks: int) -> bool:
    if tap.shards is None:
        return tap.width % ranks == 0
    may_repeat = tap.role != "q"
    return tap.shards % ranks == 0 or (may_repeat and ranks % tap.shards == 0)
