"""Accumulates all of one layer's experts at once, without waiting for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ray_smooth.stats import merge
from ray_smooth.stats.reservoir import EMPTY
from ray_smooth.stats.rows import ExpertRows

_KEY_BITS = 44  # of a row's key, below its segment's number


@dataclass(frozen=True)
class RoutedRows:
    """The inputs of the experts' down projections: a row for each token and slot, in any order."""

    hidden_SC: Tensor
    experts_S: Tensor  # negative for padding
    tokens_S: Tensor


class ExpertsRecorder:
    """Accumulates one layer's experts. A segment is one expert's first tokens, or its later."""

    def __init__(
        self, experts: int, width: int, rows: tuple[int, int], device: torch.device
    ) -> None:
        self.tokens, self.width, self._experts = 0, width, experts
        vectors = torch.zeros(2, 2, experts, width, dtype=torch.float32, device=device)
        self._absmax_KEC, self._squares_KEC = vectors
        self._counts_KE = torch.zeros(2, experts, dtype=torch.long, device=device)
        self._keys = [torch.full((experts, count), EMPTY, device=device) for count in rows]
        self._rows: list[Tensor | None] = [None, None]

    def feed(self, routed: RoutedRows, first_T: Tensor, keys_T: Tensor | None) -> None:
        """Add one batch, and keep the rows with the smallest `keys_T`, if there are keys."""
        segments, tokens_S = 2 * self._experts, routed.tokens_S
        segment_S = routed.experts_S.long() + self._experts * ~first_T[tokens_S]
        segment_S.masked_fill_(routed.experts_S < 0, segments)
        # One sort groups the rows, and puts each group in the order in which it is sampled.
        within_S = tokens_S if keys_T is None else keys_T[tokens_S] % (1 << _KEY_BITS)
        keys_S, order_S = ((segment_S << _KEY_BITS) + within_S).sort(stable=True)
        bounds = torch.arange(segments + 1, device=keys_S.device) << _KEY_BITS
        offsets = torch.searchsorted(keys_S, bounds)
        counts_KE = offsets.diff().view(2, -1)

        absmax_GC, squares_GC = _by_segment(routed.hidden_SC, segment_S, order_S, offsets)
        torch.maximum(self._absmax_KEC, absmax_GC.view_as(self._absmax_KEC), out=self._absmax_KEC)
        self._squares_KEC += squares_GC.view_as(self._squares_KEC)
        self._counts_KE += counts_KE
        self.tokens += len(first_T)
        if keys_T is not None:
            for kind, starts_E in enumerate(offsets[:-1].view(2, -1)):
                turn_R = torch.arange(self._keys[kind].shape[1], device=keys_S.device)
                at_ER = (starts_E[:, None] + turn_R).clamp_(max=len(keys_S) - 1)
                new_ER = keys_S[at_ER].masked_fill_(turn_R >= counts_KE[kind, :, None], EMPTY)
                self._keep(kind, new_ER, routed.hidden_SC[order_S[at_ER]])

    def _keep(self, kind: int, new_ER: Tensor, rows_ERC: Tensor) -> None:
        if (kept_ERC := self._rows[kind]) is not None:
            keys, places = torch.cat([self._keys[kind], new_ER], 1).sort(stable=True)
            new_ER, places_ER = keys[:, : new_ER.shape[1]], places[:, : new_ER.shape[1]]
            experts_E1 = torch.arange(self._experts, device=keys.device)[:, None]
            rows_ERC = torch.cat([kept_ERC, rows_ERC], 1)[experts_E1, places_ER]
        self._keys[kind], self._rows[kind] = new_ER, rows_ERC

    def vectors(self) -> Tensor:
        """The running vectors, by vector, expert and channel. Experts are never clipped."""
        parts = {
            merge.FIRST_MAX: self._absmax_KEC[0],
            merge.LATER_MAX: self._absmax_KEC[1],
            merge.CLIPPED: self._absmax_KEC.amax(0),
            merge.FIRST_SQUARES: self._squares_KEC[0],
            merge.LATER_SQUARES: self._squares_KEC[1],
        }
        return torch.stack([parts[vector] for vector in merge.VECTORS])

    def counts(self) -> list[list[int]]:
        """Each expert's tokens, and its first tokens. This waits for the device."""
        return torch.stack([self._counts_KE.sum(0), self._counts_KE[0]], 1).tolist()

    def sample(self) -> ExpertRows | None:
        first, later = self._rows
        if first is None or later is None:
            return None
        held = [keys < EMPTY for keys in self._keys]
        counts_KE = torch.stack([mask.sum(1) for mask in held])
        return ExpertRows(first[held[0]].cpu(), later[held[1]].cpu(), counts_KE.cpu())


def _by_segment(
    hidden_SC: Tensor, segment_S: Tensor, order_S: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Each segment's absmax and sum of squares."""
    if hidden_SC.is_cpu:
        return scattered(hidden_SC, segment_S, len(offsets) - 1)
    return segmented(hidden_SC, order_S, offsets)


def scattered(hidden_SC: Tensor, segment_S: Tensor, segments: int) -> tuple[Tensor, Tensor]:
    """Reduce by scattering, which is fast on a CPU. A GPU's atomics would vary the bytes."""
    size_SC = hidden_SC.abs().float()
    absmax_GC, squares_GC = size_SC.new_zeros(2, segments + 1, size_SC.shape[1])
    index_SC = segment_S[:, None].expand_as(size_SC)
    absmax_GC.scatter_reduce_(0, index_SC, size_SC, "amax")
    squares_GC.scatter_add_(0, index_SC, size_SC.square_())
    return absmax_GC[:-1], squares_GC[:-1]


def segmented(hidden_SC: Tensor, order_S: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    size_SC = hidden_SC[order_S].abs_().float()
    absmax_GC = torch.segment_reduce(size_SC, "max", offsets=offsets, unsafe=True, initial=0)
    return absmax_GC, torch.segment_reduce(size_SC.square_(), "sum", offsets=offsets, unsafe=True)
