"""Reads a task's tensors once, as they are stored, and keeps them where they will be used."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from ray_smooth.checkpoint.shards import Entry, Held, Shards, read_entry
from ray_smooth.plan.sizes import HELD_SHARE
from ray_smooth.utils.devices import CPU, memory_of

_HOST_SHARE = 1 / 16  # eight workers may each hold one task's tensors, and read the next one's

Place = tuple[Path, Entry]


class Holder:
    """Tensors that are too large for the device stay on the host, or else on the disk."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._thread = device, ThreadPoolExecutor(1)
        self._ahead: Future[dict[Place, Tensor]] | None = None

    def hold(self, reads: Iterable[Shards]) -> Held:
        ready, self._ahead = self._ahead.result() if self._ahead else {}, None
        places = _places(reads)
        if self._device != CPU and _size(places) <= HELD_SHARE * memory_of(self._device):
            home = self._device
        elif _fits_host(places):
            home = CPU
        else:
            return {}
        return {p: (ready.pop(p) if p in ready else read_entry(*p)).to(home) for p in places}

    def read_ahead(self, reads: Iterable[Shards]) -> None:
        """Start to read what the next `hold` will ask for, while the caller computes."""
        if _fits_host(places := _places(reads)):
            self._ahead = self._thread.submit(lambda: {p: read_entry(*p) for p in places})


def _places(reads: Iterable[Shards]) -> list[Place]:
    """Each once, in the order of the files."""
    places = {(shards.folder, entry) for shards in reads for entry in shards.stored_entries()}
    return sorted(places, key=lambda place: (place[0], place[1].file, place[1].start))


def _size(places: Sequence[Place]) -> int:
    return sum(entry.size for _, entry in places)


def _fits_host(places: Sequence[Place]) -> bool:
    return _size(places) <= _HOST_SHARE * memory_of(CPU)
