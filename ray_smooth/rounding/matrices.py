"""Rounds the smoothed matrices of one batch, from what calibration saw at their inputs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.weights import require_finite
from ray_smooth.export.tensors import own_rows
from ray_smooth.numbers.formats import NumberFormat, Rounded
from ray_smooth.plan.site import Projection
from ray_smooth.rounding import gptq
from ray_smooth.rounding.steps import joined, search_grid
from ray_smooth.smoothing.activations import SearchData, TapReader
from ray_smooth.smoothing.problem import floor, median
from ray_smooth.utils.devices import kind_of
from ray_smooth.utils.grouping import lists_by_key

_ALL_ROWS = 1 << 30
_PRIOR_TOKENS = 32
_STACKED_VALUES = {"cpu": 1 << 24, "cuda": 1 << 30}  # of the matrices and the H that go together

Inputs = tuple[Tensor, gptq.Factors | None]  # each channel's E[x²], and what GPTQ needs


@dataclass(frozen=True)
class Method:
    format: NumberFormat
    compensates: bool  # whether with GPTQ


@dataclass(frozen=True)
class BatchRounder:
    data: SearchData
    folds: Folds
    kinds: Mapping[str, str]  # by tap: the kind of a site there, which weighs the first tokens
    # For the tap that all of a layer's experts read, since they come in several batches.
    _shared: dict[tuple[str, bool], Inputs] = field(default_factory=dict)

    def round(self, methods: Mapping[Projection, Method]) -> Iterator[tuple[Projection, Rounded]]:
        """The readers of one tap share their H. Experts' own taps are stacked."""
        readers = lists_by_key(((p.tap, method), p) for p, method in methods.items())
        stacks: dict[tuple[str, Method], list[list[Projection]]] = {}
        for (name, method), some in readers.items():
            tap = self.data.taps.get(name)
            routed = tap is not None and tap.expert is not None
            stacks.setdefault(("" if routed else name, method), []).append(some)
        budget = _STACKED_VALUES[kind_of(self.data.device)]
        for (name, method), stack in stacks.items():
            count = (
                1 if name else max(budget // (8 * self.data.taps[stack[0][0].tap].width ** 2), 1)
            )
            for start in range(0, len(stack), count):
                yield from self._round_stack(stack[start : start + count], method)

    def _round_stack(
        self, stack: Sequence[Sequence[Projection]], method: Method
    ) -> Iterator[tuple[Projection, Rounded]]:
        """Each entry of `stack` has the readers of one tap, and all have the same shapes."""
        members, form = [p for some in stack for p in some], method.format
        matrices = self._read(members)
        sizes = [len(w_OC) for w_OC in matrices]
        w_BOC = torch.cat(matrices).unflatten(0, (len(stack), -1))
        matrices = list(w_BOC.flatten(0, 1).split(sizes))
        taps, key = [some[0].tap for some in stack], (members[0].tap, method.compensates)
        energy_BC, factors = self._shared.get(key) or self._inputs(taps, w_BOC, method.compensates)
        if factors and members[0].expert is not None and self.data.taps[taps[0]].expert is None:
            self._shared.clear()  # of an earlier layer
            self._shared[key] = energy_BC, factors

        ranges = _fused_ranges(members, matrices) if form.has_one_range else {}
        energies = [energy_C for energy_C, some in zip(energy_BC, stack, strict=True) for _ in some]
        grids = [
            search_grid(w_OC, energy_C, form, ranges.get(projection.fused))
            for projection, w_OC, energy_C in zip(members, matrices, energies, strict=True)
        ]
        if factors:
            moved_BOC = gptq.compensate(w_BOC, joined(grids), factors, form)
            matrices = list(moved_BOC.flatten(0, 1).split(sizes))
        for projection, w_OC, grid in zip(members, matrices, grids, strict=True):
            yield projection, form.nearest(w_OC.contiguous(), ranges.get(projection.fused), grid)

    def _read(self, projections: Collection[Projection]) -> list[Tensor]:
        folded = {}
        for name in dict.fromkeys(projection.tensor for projection in projections):
            stored = self.data.tensor(name)
            require_finite(name, stored)
            folded[name] = self.folds.apply(name, stored).float()
        return [own_rows(projection, folded[projection.tensor]) for projection in projections]

    def _inputs(self, taps: Sequence[str], w_BOC: Tensor, with_rows: bool) -> Inputs:
        """Without statistics, all channels count alike."""
        if taps[0] not in self.data.taps:
            return torch.ones_like(w_BOC[:, 0]), None
        kind, columns_BC = self.kinds.get(taps[0], "linear"), w_BOC.square().sum(1)
        reader = TapReader(self.data, self.folds)
        seen = reader.activations(taps, kind, columns_BC, _ALL_ROWS if with_rows else 0)
        tokens_B1 = reader.counts(taps, "tokens")[:, None]
        energy_BC = floor(seen.mean_square_BC, 0.01)
        # A few tokens say little about which channels matter, so their energies are evened out.
        even_B1 = _PRIOR_TOKENS / (tokens_B1 + _PRIOR_TOKENS)
        energy_BC = energy_BC.lerp(median(energy_BC), even_B1)
        if not any(map(len, seen.later)):
            return energy_BC, None
        rows = seen.rows(slice(None))
        del seen
        return energy_BC, gptq.Factors.of(rows, energy_BC)


def _fused_ranges(
    projections: Sequence[Projection], matrices: Sequence[Tensor]
) -> dict[str, Tensor]:
    """The largest weight of each set of matrices that vLLM runs as one."""
    ranges: dict[str, Tensor] = {}
    for projection, w_OC in zip(projections, matrices, strict=True):
        own = torch.stack(w_OC.aminmax()).abs().max()
        ranges[projection.fused] = torch.maximum(own, ranges.get(projection.fused, own))
    return ranges
