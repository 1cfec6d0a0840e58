"""The ways to give each unit more bits, and the best of them for any size."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ray_smooth.export.schemes import fitting_group, scheme_of
from ray_smooth.export.selection import Selection
from ray_smooth.export.size import Unquantized, file_bytes, weight_count
from ray_smooth.numbers.quantizers import Scheme
from ray_smooth.plan.experts import must_stay_quantized
from ray_smooth.settings.schema import Quant

# Both servers run it on every GPU, beside any other scheme. No other 8 bits lose as little.
EIGHT_BITS = "w8a16"

_BUCKETS = 1 << 16  # between the least and the largest size
# A measured loss is noisy, and may be negative. It counts for at least these shares.
_OF_THE_MEAN, _OF_THE_RUNG_BELOW = 0.05, 0.001

Raised = Mapping[str, str | None]  # by unit: its new preset, or None for unquantized
Losses = Mapping[str, float]  # by unit: its part of the KL divergence


@dataclass(frozen=True)
class Choice:
    raised: Raised
    size: int  # of the export, at most
    loss: float  # the sum of its units' parts


@dataclass(frozen=True)
class Ladder:
    """Each unit stands on the rung of its scheme, and may climb to 8 bits or to unquantized."""

    selection: Selection
    quant: Quant
    model: Unquantized

    def apply(self, raised: Raised) -> Selection:
        schemes = {unit: name and self._scheme(unit, name) for unit, name in raised.items()}
        return self.selection.with_raised({unit: one or None for unit, one in schemes.items()})

    @cached_property
    def to_eight_bits(self) -> Raised:
        """All the units that gain by it, and that the servers take so."""
        found, selection = {}, self.selection
        for unit, (first, *_) in selection.units.items():
            is_rounded = selection.is_coarse(first) and first.module not in selection.kept
            gains = is_rounded or selection.schemes[first.module].activations
            if gains and not first.is_biased_expert and self._group(unit):
                found[unit] = EIGHT_BITS
        return found

    def best(self, losses: Losses, losses_at_8: Losses, sizes: Sequence[int]) -> list[Choice]:
        """For each size, the raises that leave the least loss. Something always stays quantized.

        It is a knapsack with one choice from each group, solved for all sizes at once.
        """
        groups = list(self._groups(*self._floored(losses, losses_at_8)))
        least = self.model.export_bytes(self.selection)
        bucket = sum(max(one.size for one in group) for group in groups) // _BUCKETS + 1
        costs = [[-(-one.size // bucket) for one in group] for group in groups]
        loss_B, picks = np.zeros(sum(map(max, costs)) + 1), []
        for group, own in zip(groups, costs, strict=True):
            loss_KB = np.full((len(group), len(loss_B)), np.inf)
            for row_B, one, cost in zip(loss_KB, group, own, strict=True):
                row_B[cost:] = loss_B[: len(loss_B) - cost] + one.loss
            loss_B = loss_KB.min(0)
            picks.append(loss_KB.argmin(0).astype(np.int8))

        def choose(room: int) -> Choice:
            taken = []
            for group, own, pick_B in reversed(list(zip(groups, costs, picks, strict=True))):
                taken.append(group[pick_B[room]])
                room -= own[pick_B[room]]
            raised = {unit: name for one in taken[::-1] for unit, name in one.raised.items()}
            return Choice(raised, least + sum(c.size for c in taken), sum(c.loss for c in taken))

        most = max(len(loss_B) - 2, 0)
        return [choose(min(max(size - least, 0) // bucket, most)) for size in sizes]

    def _floored(self, losses: Losses, at_8: Losses) -> tuple[Losses, Losses]:
        """A unit that loses exactly nothing, as one that a source has in its format, stays at 0."""
        units = self.selection.units
        weights = {unit: weight_count(own, self.model.shapes) for unit, own in units.items()}
        inner = [unit for unit, own in units.items() if not own[0].outer] or list(units)
        mean = sum(abs(losses[unit]) for unit in inner) / sum(weights[unit] for unit in inner)
        found = {u: losses[u] and max(losses[u], _OF_THE_MEAN * mean * weights[u]) for u in units}
        return found, {u: max(at_8[u], _OF_THE_RUNG_BELOW * found[u]) for u in self.to_eight_bits}

    def _groups(self, losses: Losses, at_8: Losses) -> Iterator[list[Choice]]:
        """Those that exclude each other, each with the bytes that it adds."""
        selection, model, ends = self.selection, self.model, []
        units = selection.units
        rungs = {EIGHT_BITS: self.apply(self.to_eight_bits), None: self.apply(dict.fromkeys(units))}
        for unit, own in units.items():
            left: dict[str | None, float] = {EIGHT_BITS: at_8[unit]} if unit in at_8 else {}
            if not must_stay_quantized(own[0]):
                left[None] = 0.0
            arguments = own, model.shapes, model.dtypes[own[0].tensor]
            now, group = file_bytes(selection, *arguments), [Choice({}, 0, losses[unit])]
            for name, loss in left.items():
                added = max(file_bytes(rungs[name], *arguments) - now, 0)
                group.append(Choice({unit: name}, added, loss))
            if own[0].is_end:
                ends.append(group)
            else:
                yield group
        # Tied ends share a tensor while neither is quantized, so they are chosen together.
        together, least = [], model.export_bytes(selection)
        for some in itertools.product(*ends):
            raised = {unit: name for one in some for unit, name in one.raised.items()}
            added = max(model.export_bytes(self.apply(raised)) - least, 0)
            together.append(Choice(raised, added, sum(one.loss for one in some)))
        yield together

    def _scheme(self, unit: str, preset: str) -> Scheme:
        size = self._group(unit) or self.quant.group_size
        routed = self.selection.units[unit][0].expert is not None
        return scheme_of(self.quant.with_preset(preset, group_size=size), routed=routed)

    def _group(self, unit: str) -> int | None:
        return fitting_group(self.selection.units[unit], self.model.shapes, self.quant.group_size)
