"""Reservoir sampling of rows, keyed by a hash so that neither batching nor rank changes it."""

import torch
from torch import Tensor

EMPTY = 2**62  # above every key


def row_keys(ids_T: Tensor, positions_T: Tensor, sequences: int, seed: int) -> Tensor:
    """A pseudo-random key for each token, from its position and its whole sequence.

    With the token alone, a prompt that many sequences share would be sampled always or never.
    """
    positions_T = positions_T.long()
    sequence_T = ((positions_T == 0).cumsum(0) - 1).clamp_(min=0)
    tokens_T = _mix(_mix(ids_T.long() + seed) + positions_T)
    totals = positions_T.new_zeros(max(sequences, 1)).index_add_(0, sequence_T, tokens_T)
    return _mix(totals[sequence_T] + positions_T) & (EMPTY - 1)


def _mix(x: Tensor) -> Tensor:
    for _ in range(3):  # multiplication wraps around
        x = (x ^ (x >> 31)) * 0x2545F4914F6CDD1D + 1
    return x ^ (x >> 29)


class Reservoir:
    """Keeps the `first` first tokens and the `later` other tokens that have the smallest keys."""

    def __init__(self, first: int, later: int, device: torch.device) -> None:
        self._spare = first + later  # the slot that takes the rows which lose
        self._keys = torch.full((self._spare,), EMPTY, device=device)
        self._kinds = [(0, self._keys[:first]), (first, self._keys[first:])]

    def begin_batch(self, keys_T: Tensor, first_T: Tensor) -> None:
        """Decide, once for all taps, which slots this batch's rows take over."""
        rows, slots = [], []
        for (start, kept), eligible_T in zip(self._kinds, (first_T, ~first_T), strict=True):
            count = min(len(kept), len(keys_T))
            # The best newcomer meets the worst holder, the second best the second worst, and so on.
            new, row = (x[:count] for x in keys_T.masked_fill(~eligible_T, EMPTY).sort(stable=True))
            old, slot = (x[:count] for x in kept.sort(descending=True, stable=True))
            kept.index_copy_(0, slot, torch.minimum(new, old))
            rows.append(row)
            slots.append((slot + start).masked_fill(new >= old, self._spare))
        self._rows, self._slots = torch.cat(rows), torch.cat(slots)

    def update(self, kept_RC: Tensor | None, x_TC: Tensor) -> Tensor:
        if kept_RC is None:
            kept_RC = x_TC.new_empty(self._spare + 1, x_TC.shape[1])
        return kept_RC.index_copy_(0, self._slots, x_TC.index_select(0, self._rows))

    def filled(self) -> list[Tensor]:
        """For each kind, the slots that hold a row, in key order. This waits for the device."""
        ordered = [(start, *kept.sort(stable=True)) for start, kept in self._kinds]
        return [slots[keys < EMPTY] + start for start, keys, slots in ordered]
