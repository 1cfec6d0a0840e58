"""Rounds the smoothed matrices of one batch, from what calibration saw at their inputs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.weights import require_finite
from ray_smooth.export.tensors import own_rows
from ray_smooth.numbers.formats import Grid, NumberFormat, Rounded
from ray_smooth.plan.site import Projection
from ray_smooth.plan.sizes import STACKED_VALUES
from ray_smooth.plan.stacked import Shapes
from ray_smooth.rounding import choosing, gptq, outputs
from ray_smooth.rounding.damping import hessian
from ray_smooth.rounding.steps import search_grid
from ray_smooth.smoothing.activations import SearchData, TapReader
from ray_smooth.smoothing.problem import Rows, floor, median
from ray_smooth.utils.devices import kind_of
from ray_smooth.utils.grouping import lists_by_key

_ALL_ROWS = 1 << 30
_PRIOR_TOKENS = 32

Inputs = tuple[Tensor, gptq.Factors | None]  # each channel's E[x²], and what GPTQ needs


@dataclass(frozen=True)
class Method:
    format: NumberFormat
    compensates: bool  # whether with GPTQ


@dataclass(frozen=True)
class BatchRounder:
    data: SearchData
    shapes: Shapes
    folds: Folds
    kinds: Mapping[str, str]  # by tap: the kind of a site there, which weighs the first tokens
    # What all of a layer's experts share, since they come in several batches.
    _shared_inputs: dict[tuple[str, Method], Inputs] = field(default_factory=dict)
    _shared_outputs: dict[str, gptq.Factors | None] = field(default_factory=dict)

    def round(self, methods: Mapping[Projection, Method]) -> Iterator[tuple[Projection, Rounded]]:
        """The readers of one tap share their H. Taps whose readers are alike are stacked."""
        readers = lists_by_key(((p.tap, method), p) for p, method in methods.items())
        stacks = lists_by_key(((how, self._kind(some)), some) for (_, how), some in readers.items())
        budget = STACKED_VALUES[kind_of(self.data.device)]
        for (method, _), stack in stacks.items():
            sizes = [p.shape(self.shapes) for p in stack[0]]
            each = 8 * sizes[0][1] * max(sizes[0][1], sum(rows for rows, _ in sizes))
            count = max(budget // each, 1)
            for start in range(0, len(stack), count):
                yield from self._round_stack(stack[start : start + count], method)

    def _kind(self, readers: Sequence[Projection]) -> object:
        """Equal for the readers of two taps that can be rounded as one stack."""
        first, shapes = readers[0], tuple(p.shape(self.shapes) for p in readers)
        if first.tap not in self.data.taps or self._reads_the_block(first):
            return first.tap
        return shapes, first.expert is None, self.kinds.get(first.tap)

    def _reads_the_block(self, projection: Projection) -> bool:
        """Whether it is a routed expert's gate or up."""
        return projection.expert is not None and self.data.taps[projection.tap].expert is None

    def _round_stack(
        self, stack: Sequence[Sequence[Projection]], method: Method
    ) -> Iterator[tuple[Projection, Rounded]]:
        """Each entry of `stack` has the readers of one tap, and all have the same shapes."""
        members, form = [p for some in stack for p in some], method.format
        matrices = self._read(members)
        sizes = [len(w_OC) for w_OC in matrices]
        w_BOC = torch.cat(matrices).unflatten(0, (len(stack), -1))
        matrices = list(w_BOC.flatten(0, 1).split(sizes))
        taps, key = [some[0].tap for some in stack], (members[0].tap, method)
        energy_BC, factors = (
            self._shared_inputs.get(key)
            or (self._head_inputs(method) if members[0].outer == "head" else None)
            or self._inputs(taps, w_BOC, method)
        )
        if factors and self._reads_the_block(members[0]):
            self._shared_inputs.clear()  # of an earlier layer
            self._shared_inputs[key] = energy_BC, factors

        shared = _fused_ranges(members, matrices) if form.has_one_range else {}
        ranges = [shared.get(projection.fused) for projection in members]
        energies = [energy_C for energy_C, some in zip(energy_BC, stack, strict=True) for _ in some]
        grid = absmax_BO = None
        if not (factors and choosing.can_choose(form, w_BOC.shape[2])):
            each = zip(matrices, energies, ranges, strict=True)
            grid = Grid.joined([search_grid(w, energy, form, top) for w, energy, top in each])
            grid = grid.map(lambda x_OG: x_OG.unflatten(0, w_BOC.shape[:2]))
        elif shared:
            tops = (shared[p.fused].expand(size) for p, size in zip(members, sizes, strict=True))
            absmax_BO = torch.cat(list(tops)).view(w_BOC.shape[:2])
        if factors:
            rounder = _RowRounder(factors, form, grid, absmax_BO)
            del matrices
            w_BOC, grid = rounder.all_rows(w_BOC, self._outputs(stack))
        assert grid
        grid, start = grid.map(lambda x_BOG: x_BOG.flatten(0, 1)), 0
        w_XC = w_BOC.flatten(0, 1)
        for projection, size, top in zip(members, sizes, ranges, strict=True):
            rows = itemgetter(slice(start, start := start + size))
            yield projection, form.nearest(rows(w_XC).contiguous(), top, grid.map(rows))

    def _outputs(self, stack: Sequence[Sequence[Projection]]) -> gptq.Factors | None:
        """The factors of each entry's G, if calibration has it. A layer's experts share one."""
        gradients, first = self.data.gradients, stack[0][0]
        # Each gate and up of an expert would need a G of its own, and the head's is too large.
        if not gradients or first.outer or self._reads_the_block(first):
            return None
        is_routed = first.expert is not None
        if is_routed and first.unit in self._shared_outputs:
            return self._shared_outputs[first.unit]
        each = (
            gradients.covariance(some, self.folds) for some in stack[: 1 if is_routed else None]
        )
        known = [covariance_OO for covariance_OO in each if covariance_OO is not None]
        is_whole = len(known) == (1 if is_routed else len(stack))
        found = outputs.factors_of(torch.stack(known)) if is_whole else None
        if is_routed:
            self._shared_outputs.clear()
            self._shared_outputs[first.unit] = found
        return found

    def _read(self, projections: Collection[Projection]) -> list[Tensor]:
        folded = {}
        for name in dict.fromkeys(projection.tensor for projection in projections):
            stored = self.data.tensor(name)
            require_finite(name, stored)
            folded[name] = self.folds.apply(name, stored).float()
        return [own_rows(projection, folded[projection.tensor]) for projection in projections]

    def _head_inputs(self, method: Method) -> Inputs | None:
        """From the backward walk, if there was one."""
        gradients, form = self.data.gradients, method.format
        if not (gradients and method.compensates) or (x_RC := gradients.head_rows()) is None:
            return None
        energy_1C = floor(x_RC.square().mean(0, keepdim=True), 0.01)
        rows = Rows(x_RC[None], torch.ones_like(x_RC[None, :, 0]))
        group = form.columns if choosing.can_choose(form, x_RC.shape[1]) else None
        return energy_1C, gptq.Factors.of(*hessian(rows, energy_1C), group)

    def _inputs(self, taps: Sequence[str], w_BOC: Tensor, method: Method) -> Inputs:
        """Without statistics, all channels count alike."""
        if taps[0] not in self.data.taps:
            return torch.ones_like(w_BOC[:, 0]), None
        # An expert has few rows. Any other tap's are too large to hold beside the next one's.
        count = len(taps) if self.data.taps[taps[0]].expert is not None else 1
        runs = [slice(start, start + count) for start in range(0, len(taps), count)]
        found = [self._observed(taps[run], w_BOC[run], method.compensates) for run in runs]
        energy_BC = torch.cat([energy_BC for energy_BC, _ in found])
        known = [one for _, one in found if one is not None]
        if len(known) < len(runs):
            return energy_BC, None
        del found
        form = method.format
        group = form.columns if choosing.can_choose(form, w_BOC.shape[2]) else None
        return energy_BC, gptq.Factors.of(
            known.pop() if len(known) == 1 else torch.cat(known), energy_BC, group
        )

    def _observed(
        self, taps: Sequence[str], w_BOC: Tensor, with_rows: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Each channel's E[x²], and the channels' correlations if there are rows, both damped."""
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
        rows, firsts = seen.rows(slice(None)), seen.first.weights_BR.shape[1]
        del seen
        correlation_BCC, energy_BC = hessian(rows, energy_BC, firsts)
        return energy_BC, correlation_BCC


@dataclass(frozen=True)
class _RowRounder:
    """Runs GPTQ on any rows of a stack. Without a `grid`, it chooses their steps too."""

    factors: gptq.Factors
    form: NumberFormat
    grid: Grid | None
    absmax_BO: Tensor | None

    def all_rows(self, w_BOC: Tensor, of_outputs: gptq.Factors | None) -> tuple[Tensor, Grid]:
        if of_outputs:
            return outputs.in_blocks(w_BOC, of_outputs, self.some_rows)
        return self.some_rows(w_BOC, None)

    def some_rows(self, w_BOC: Tensor, rows_Br: Tensor | None) -> tuple[Tensor, Grid]:
        if self.grid:
            grid = self.grid.map(partial(outputs.of_rows, rows_Br=rows_Br))
            return gptq.compensate(w_BOC, grid, self.factors, self.form), grid
        absmax_BO = None if self.absmax_BO is None else outputs.of_rows(self.absmax_BO, rows_Br)
        return choosing.compensate(w_BOC, absmax_BO, self.factors, self.form)


def _fused_ranges(
    projections: Sequence[Projection], matrices: Sequence[Tensor]
) -> dict[str, Tensor]:
    """The largest weight of each set of matrices that vLLM runs as one."""
    ranges: dict[str, Tensor] = {}
    for projection, w_OC in zip(projections, matrices, strict=True):
        own = torch.stack(w_OC.aminmax()).abs().max()
        ranges[projection.fused] = torch.maximum(own, ranges.get(projection.fused, own))
    return ranges
