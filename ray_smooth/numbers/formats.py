"""Number formats: how a matrix becomes levels, steps and bytes, in a source or in an export."""

import math
from dataclasses import dataclass

from torch import Tensor

from ray_smooth.numbers import packing
from ray_smooth.numbers.groups import absmax, grouped, ungrouped
from ray_smooth.numbers.levels import FP4, FP8, Levels, integers
from ray_smooth.numbers.packing import IntegerWords, Packing, Stored, TensorSpec
from ray_smooth.numbers.steps import Fp8UnderGlobalScale, PowersOfTwo, SearchedFloats, StepRule


@dataclass(frozen=True)
class Rounded:
    """A matrix as levels and steps, before any packing."""

    levels_OGc: Tensor
    step_OG: Tensor
    columns: int
    shared_absmax: Tensor | None  # the range that gave a step for all of it, or a global scale

    def values(self) -> Tensor:
        """The float32 matrix that a server computes with."""
        return ungrouped(self.levels_OGc * self.step_OG[..., None], self.columns)


@dataclass(frozen=True)
class NumberFormat:
    """`rows` by `columns` values share a step, and None stands for all."""

    levels: Levels
    steps: StepRule
    packing: Packing
    rows: int | None = 1
    columns: int | None = None
    zero_point: bool = False  # only sources have one

    @property
    def has_one_range(self) -> bool:
        """Whether the whole matrix's range sets its step, or its global scale."""
        return self.rows is None or self.steps.has_global_scale

    def plain_steps(self, x_RC: Tensor, shared_absmax: Tensor | None) -> Tensor:
        """The step of each row's groups, from their largest values or from a static range."""
        if shared_absmax is not None and not self.steps.has_global_scale:
            return self.steps.plain(shared_absmax[..., None, None], self.levels)
        absmax_RG = absmax(grouped(x_RC, self.columns), -1)
        if self.rows != 1 and x_RC.shape[-2]:
            blocks = grouped(absmax_RG.mT, self.rows)
            largest = blocks.amax(-1, keepdim=True).expand_as(blocks)
            absmax_RG = ungrouped(largest, x_RC.shape[-2]).mT
        return self.steps.plain(absmax_RG, self.levels, shared_absmax)

    def nearest(
        self, x_RC: Tensor, shared_absmax: Tensor | None, step_RG: Tensor | None = None
    ) -> Rounded:
        """Round each value by itself, with the plain steps unless others are given."""
        step_RG = self.plain_steps(x_RC, shared_absmax) if step_RG is None else step_RG
        levels_RGc = self.levels.nearest(grouped(x_RC, self.columns) / step_RG[..., None])
        return Rounded(levels_RGc, step_RG, x_RC.shape[-1], shared_absmax)

    def step_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """The last block of each side may be shorter."""
        return math.ceil(rows / (self.rows or rows)), math.ceil(columns / (self.columns or columns))

    def describe(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        """The tensors that `pack` gives for a matrix of this shape."""
        steps = self.step_shape(rows, columns) if self.rows else (1,)
        return self.packing.describe(rows, columns) | self.steps.describe(steps)

    def pack(self, rounded: Rounded) -> dict[str, Tensor]:
        steps = rounded.step_OG[:: self.rows] if self.rows else rounded.step_OG[0]
        levels = self.packing.pack(ungrouped(rounded.levels_OGc, rounded.columns))
        return levels | self.steps.pack(steps, rounded.shared_absmax)

    def unpack(self, stored: Stored) -> Rounded:
        """The levels that it returns have had any zero points taken off."""
        levels_OC = self.packing.unpack(stored).float()
        rows, columns = levels_OC.shape
        size, group_C = self.columns, stored.get("weight_g_idx")
        if group_C is not None and group_C.min() >= 0:  # each column names its group
            size = 1

        def by_row(by_block: Tensor) -> Tensor:
            x_OG = by_block.view(self.step_shape(rows, columns))
            x_OG = x_OG.repeat_interleave(self.rows or rows, 0)[:rows]
            return x_OG if size == self.columns else x_OG[:, group_C]

        levels_OGc = grouped(levels_OC, size)
        if self.zero_point:
            levels_OGc = levels_OGc - by_row(self._zero_points(stored, rows))[..., None]
        return Rounded(levels_OGc, by_row(self.steps.unpack(stored)), columns, None)

    def _zero_points(self, stored: Stored, rows: int) -> Tensor:
        zeros = stored["weight_zero_point"]
        if isinstance(self.packing, IntegerWords) and zeros.dtype == self.packing.dtype:
            zeros = self.packing.unpack({self.packing.key: zeros}, axis=0)
            zeros = zeros[: self.step_shape(rows, 1)[0]]
        return zeros.float()


# By the names that the settings use. A format that has `columns` here allows no other group size.
FORMATS = {
    "int8": NumberFormat(integers(8), StepRule(), packing.INTEGER_BYTES),
    "fp8": NumberFormat(FP8, StepRule(), packing.FP8_BYTES),
    "int4": NumberFormat(integers(4), SearchedFloats(), packing.integer_words(4)),
    "nvfp4": NumberFormat(FP4, Fp8UnderGlobalScale(), packing.FP4_PAIRS, columns=16),
    "mxfp4": NumberFormat(FP4, PowersOfTwo(), packing.FP4_PAIRS, columns=32),
}
