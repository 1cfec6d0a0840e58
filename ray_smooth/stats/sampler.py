"""Chooses rows by a hash, so that the sample depends on neither the batching nor the rank."""

import torch
from torch import Tensor

_EMPTY = 2**62  # above every key


def row_keys(ids_T: Tensor, positions_T: Tensor, sequences: int, seed: int) -> Tensor:
    """A pseudo-random key for each token, from its position and its whole sequence.

    With the token alone, a prompt that many sequences share would be sampled always or never.
    """
    positions_T = positions_T.long()
    sequence_T = ((positions_T == 0).cumsum(0) - 1).clamp_(min=0)
    tokens_T = _mix(_mix(ids_T.long() + seed) + positions_T)
    totals = positions_T.new_zeros(max(sequences, 1)).index_add_(0, sequence_T, tokens_T)
    return _mix(totals[sequence_T] + positions_T) & (_EMPTY - 1)


def _mix(x: Tensor) -> Tensor:
    for _ in range(3):  # multiplication wraps around
        x = (x ^ (x >> 31)) * 0x2545F4914F6CDD1D + 1
    return x ^ (x >> 29)


class Sampler:
    """Keeps the `first` first tokens and the `later` other tokens that have the smallest keys."""

    def __init__(self, first: int, later: int, device: torch.device) -> None:
        self.sizes = [first, later]
        self._keys = torch.full((first + later,), _EMPTY, device=device)

    def step(self, keys_T: Tensor, first_T: Tensor) -> None:
        """Decide, once for all taps, which slots this step's rows take over."""
        kept, slots, rows = [], [], []
        start = 0
        for old, eligible_T in zip(self._keys.split(self.sizes), (first_T, ~first_T), strict=True):
            merged = torch.cat([old, keys_T.masked_fill(~eligible_T, _EMPTY)])
            keys, order = (part[: len(old)] for part in merged.sort(stable=True))
            kept.append(keys)
            slots.append(order.clamp(max=len(old) - 1) + start)
            rows.append(order - len(old))
            start += len(old)
        self._keys, self._slots, row = torch.cat(kept), torch.cat(slots), torch.cat(rows)
        self._new, self._rows = (row >= 0)[:, None], row.clamp(min=0)

    def update(self, kept_RC: Tensor | None, x_TC: Tensor) -> Tensor:
        new_RC = x_TC.index_select(0, self._rows)
        if kept_RC is None:
            return new_RC
        return torch.where(self._new, new_RC, kept_RC.index_select(0, self._slots))

    def filled(self) -> list[int]:
        """How many slots of each kind hold a row. This waits for the device."""
        return [int((keys < _EMPTY).sum()) for keys in self._keys.split(self.sizes)]
