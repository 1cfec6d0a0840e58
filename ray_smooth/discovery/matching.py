"""Finds the channels of a source whose signatures are those of some readers' input."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ray_smooth.checkpoint.channels import as_matrix, pool
from ray_smooth.plan.site import Span, Ties

_TOLERANCE = 1e-3  # of the signatures' root mean square
_POWERS = 1.0, 0.5  # a squared ReLU doubles the charge of what feeds it


@dataclass(frozen=True)
class Match:
    span: Span
    ties: Ties | None
    power: float


def match(source_CK: Tensor, read_CK: Tensor) -> Match | None:
    for power in _POWERS:
        if span := _span(source_CK * power, read_CK):
            return Match(span, None, power)
    for ties in _possible_ties(len(read_CK)):
        if span := _span(source_CK, pool(read_CK.T, ties, "sum").T):
            return Match(span, ties, 1.0)
    return None


def _possible_ties(width: int) -> Iterator[Ties]:
    """Each way in which several heads of a group could read the same channels of a source."""
    for head_dim in _divisors(width)[1:]:
        for groups in _divisors(width // head_dim)[:-1]:
            yield Ties(groups, head_dim)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if not number % n]


def _span(source_CK: Tensor, wanted_WK: Tensor) -> Span | None:
    """The channels that have the wanted signatures, if they lie in evenly spaced runs."""
    width, limit = len(wanted_WK), _TOLERANCE * wanted_WK.square().mean().sqrt()
    if width > len(source_CK):
        return None

    def near(found: Tensor, wanted: Tensor) -> Tensor:
        return (found - wanted).abs().amax(-1) < limit

    def places(channel: int) -> list[int]:
        return near(source_CK, wanted_WK[channel]).nonzero().flatten().tolist()

    for start in places(0):
        run_WK = source_CK[start : start + width]
        size = int(near(run_WK, wanted_WK[: len(run_WK)]).cumprod(0).sum())
        if size == width:
            return Span(start, size)
        for second in places(size) if not width % size else ():
            span = Span(start, size, width // size, second - start)
            fits = span.stride > size and span.end <= len(source_CK)
            if fits and near(as_matrix(source_CK, 0, span).T, wanted_WK).all():
                return span
    return None
