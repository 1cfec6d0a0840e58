"""Number formats: how a matrix becomes levels, steps and bytes, in a source or in an export."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ray_smooth.numbers import packing, steps
from ray_smooth.numbers.groups import absmax, grouped, ungrouped
from ray_smooth.numbers.levels import FP4, FP8, Levels, integers
from ray_smooth.numbers.packing import IntegerWords, Packing, Stored, TensorSpec
from ray_smooth.numbers.steps import StepRule

_ZEROS = "weight_zero_point"


@dataclass(frozen=True)
class Grid:
    """The values that each group can take: (level - zero) x step."""

    step_OG: Tensor
    zero_OG: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Grid":
        return Grid(change(self.step_OG), None if self.zero_OG is None else change(self.zero_OG))

    @staticmethod
    def joined(grids: Sequence["Grid"], axis: int = 0) -> "Grid":
        zeros = [grid.zero_OG for grid in grids if grid.zero_OG is not None]
        steps = torch.cat([grid.step_OG for grid in grids], axis)
        return Grid(steps, torch.cat(zeros, axis) if zeros else None)


@dataclass(frozen=True)
class Rounded:
    """A matrix as levels and steps, before any packing."""

    levels_OGc: Tensor  # less their zero points
    grid: Grid
    columns: int
    shared_absmax: Tensor | None  # the range that gave a step for all of it, or a global scale

    def values(self) -> Tensor:
        """The float32 matrix that the stored tensors stand for."""
        return ungrouped(self.levels_OGc * self.grid.step_OG[..., None], self.columns)


@dataclass(frozen=True)
class NumberFormat:
    """`rows` by `columns` values share a step, and None stands for all."""

    levels: Levels
    steps: StepRule
    packing: Packing
    rows: int | None = 1
    columns: int | None = None
    zero_point: bool = False

    @property
    def has_one_range(self) -> bool:
        """Whether the whole matrix's range sets its step, or its global scale."""
        return self.rows is None or self.steps.has_global_scale

    def plain_steps(self, x_RC: Tensor, shared_absmax: Tensor | None) -> Tensor:
        """The step of each row's groups, from their largest values or from a static range."""
        if shared_absmax is not None and not self.steps.has_global_scale:
            return self.steps.plain(shared_absmax[..., None, None], self.levels)
        if self.zero_point:
            return self.steps.plain(self._spans(x_RC)[1], self.levels)
        absmax_RG = absmax(grouped(x_RC, self.columns), -1)
        if self.rows != 1 and x_RC.shape[-2]:
            blocks = grouped(absmax_RG.mT, self.rows)
            largest = blocks.amax(-1, keepdim=True).expand_as(blocks)
            absmax_RG = ungrouped(largest, x_RC.shape[-2]).mT
        return self.steps.plain(absmax_RG, self.levels, shared_absmax)

    def plain_grid(self, x_RC: Tensor, shared_absmax: Tensor | None) -> Grid:
        step_RG = self.plain_steps(x_RC, shared_absmax)
        if not self.zero_point:
            return Grid(step_RG)
        return Grid(step_RG, self.levels.nearest(-0.5 - self._spans(x_RC)[0] / step_RG))

    def grids(self, w_OC: Tensor, shared_absmax: Tensor | None) -> Grid:
        """Those to try, along a new first axis.

        With zero points, each step comes with the two that centre its group best.
        """
        step_KOG = self.steps.candidates(self.plain_steps(w_OC, shared_absmax), shared_absmax)
        if not self.zero_point:
            return Grid(step_KOG)
        centre_KOG = -self._spans(w_OC)[0] / step_KOG
        zero_KOG = self.levels.nearest(torch.cat([centre_KOG - 1, centre_KOG]))
        return Grid(torch.cat([step_KOG, step_KOG]), zero_KOG)

    def _spans(self, x_RC: Tensor) -> tuple[Tensor, Tensor]:
        """The middle and half the width of the range that holds each group's values, and 0."""
        x_RGc = grouped(x_RC, self.columns)
        low_RG, high_RG = x_RGc.amin(-1).clamp_(max=0), x_RGc.amax(-1).clamp_(min=0)
        return (high_RG + low_RG) / 2, (high_RG - low_RG) / 2

    def nearest(
        self, x_RC: Tensor, shared_absmax: Tensor | None, grid: Grid | None = None
    ) -> Rounded:
        """Round each value by itself, on the plain grid unless another is given."""
        grid = grid or self.plain_grid(x_RC, shared_absmax)
        x_RGc = grouped(x_RC, self.columns) / grid.step_OG[..., None]
        if grid.zero_OG is None:
            levels_RGc = self.levels.nearest(x_RGc)
        else:
            zero_RG1 = grid.zero_OG[..., None]
            levels_RGc = self.levels.nearest(x_RGc.add_(zero_RG1)).sub_(zero_RG1)
        return Rounded(levels_RGc, grid, x_RC.shape[-1], shared_absmax)

    def computed(self, rounded: Rounded) -> Tensor:
        """The float32 matrix that a kernel computes with. It overwrites the levels."""
        products = self.steps.products(rounded.levels_OGc, rounded.grid.step_OG)
        return ungrouped(products, rounded.columns)

    def step_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """The last block of each side may be shorter."""
        return math.ceil(rows / (self.rows or rows)), math.ceil(columns / (self.columns or columns))

    def describe(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        """The tensors that `pack` gives for a matrix of this shape."""
        shape = self.step_shape(rows, columns) if self.rows else (1,)
        found = self.packing.describe(rows, columns) | self.steps.describe(shape)
        if self.zero_point:
            words = math.ceil(rows / self.packing.per_word)
            found[_ZEROS] = TensorSpec(self.packing.dtype, (words, shape[-1]))
        return found

    def pack(self, rounded: Rounded) -> dict[str, Tensor]:
        if self.steps.found_again:  # they may be smaller now, which changes no value
            rounded = self.nearest(rounded.values(), None)
        levels_OGc, step_OG, zeros = rounded.levels_OGc, rounded.grid.step_OG, {}
        if (zero_OG := rounded.grid.zero_OG) is not None:
            assert isinstance(self.packing, IntegerWords)
            levels_OGc = levels_OGc + zero_OG[..., None]
            zeros[_ZEROS] = self.packing.pack(zero_OG, axis=0)[self.packing.key]
        levels = self.packing.pack(ungrouped(levels_OGc, rounded.columns))
        shared = step_OG[:: self.rows] if self.rows else step_OG[0]
        return levels | self.steps.pack(shared, rounded.shared_absmax) | zeros

    def unpack(self, stored: Stored) -> Rounded:
        levels_OC = self.packing.unpack(stored).float()
        rows, columns = levels_OC.shape
        size, group_C = self.columns, stored.get("weight_g_idx")
        if group_C is not None and group_C.min() >= 0:  # each column names its group
            size = 1

        def by_row(by_block: Tensor) -> Tensor:
            x_OG = by_block.view(self.step_shape(rows, columns))
            x_OG = x_OG.repeat_interleave(self.rows or rows, 0)[:rows]
            return x_OG if size == self.columns else x_OG[:, group_C]

        levels_OGc, zero_OG = grouped(levels_OC, size), None
        if self.zero_point:
            zero_OG = by_row(self._zero_points(stored, rows))
            levels_OGc = levels_OGc - zero_OG[..., None]
        return Rounded(levels_OGc, Grid(by_row(self.steps.unpack(stored)), zero_OG), columns, None)

    def _zero_points(self, stored: Stored, rows: int) -> Tensor:
        zeros = stored[_ZEROS]
        if isinstance(self.packing, IntegerWords) and zeros.dtype == self.packing.dtype:
            zeros = self.packing.unpack({self.packing.key: zeros}, axis=0)
            zeros = zeros[: self.step_shape(rows, 1)[0]]
        return zeros.float()


_INT4 = integers(4), steps.SearchedFloats(), packing.integer_words(4)

# By the names that the settings use. A format that has `columns` here allows no other group size.
FORMATS = {
    "int8": NumberFormat(integers(8), StepRule(), packing.INTEGER_BYTES),
    "fp8": NumberFormat(FP8, StepRule(), packing.FP8_BYTES),
    "int4": NumberFormat(*_INT4),
    "int4_asym": NumberFormat(*_INT4, zero_point=True),
    "nvfp4": NumberFormat(FP4, steps.Fp8UnderGlobalScale(), packing.FP4_PAIRS, columns=16),
    "mxfp4": NumberFormat(
        FP4, steps.SearchedPowers(doubles_from=1.75), packing.MXFP4_PAIRS, columns=32
    ),
    "mxfp8": NumberFormat(FP8, steps.PowersOfTwo(), packing.MXFP8_BYTES, columns=32),
}
