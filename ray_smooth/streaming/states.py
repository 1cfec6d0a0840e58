"""What one layer passes to the next, for all sequences. Too much of it waits on the disk."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ray_smooth.corpus.chunks import INPUT_NAMES, Chunk
from ray_smooth.modeling.sight import PICTURES

Batch = Mapping[str, Any]  # the model's inputs, and any `PICTURES`
State = dict[str, Any]  # for one batch: each stack's latest output, and any shared keys and values

HELD_BYTES = 1 << 31  # of all the states in a process


class States:
    """A state for each batch. Without any given, they are those before the first layer."""

    _alive: ClassVar["weakref.WeakSet[States]"] = weakref.WeakSet()

    def __init__(self, batches: Sequence[Batch], states: Iterable[State] | None = None) -> None:
        self.batches, self._bytes = batches, 0
        self._states: list[State | int] = []  # a number is a state's place in the file
        self._file: IO[bytes] | None = None
        self._alive.add(self)
        for state in ({} for _ in batches) if states is None else states:
            self._add(state)

    def __iter__(self) -> Iterator[tuple[Batch, State]]:
        """Each batch with its state, on the batch's device. The caller may add to that state."""
        for batch, state in zip(self.batches, self._states, strict=True):
            if isinstance(state, int):
                assert self._file
                self._file.seek(state)
                state = pickle.load(self._file)
            yield batch, moved(state, next(iter(batch.values())).device)

    def _add(self, state: State) -> None:
        size = sum(x.nbytes for x in tree_leaves(state) if isinstance(x, Tensor))
        if size + sum(states._bytes for states in self._alive) <= HELD_BYTES:
            self._bytes += size
            self._states.append(state)
            return
        if not self._file:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._states.append(self._file.tell())
        pickle.dump(moved(state, "cpu"), self._file)


def moved(state: State, device: torch.device | str) -> State:
    """A state of its own that has the same tensors, on this device and outside any graph."""
    return tree_map_only(Tensor, lambda x: x.detach().to(device), state)


def model_inputs(chunk: Chunk, numbers: Sequence[int], device: torch.device) -> Batch:
    """These sequences of a chunk, which have one length, as a batch. One with pictures is alone."""
    batch: dict[str, Any] = {
        INPUT_NAMES[stream]: torch.from_numpy(np.stack([ids[n] for n in numbers])).long().to(device)
        for stream, ids in chunk.streams.items()
    }
    if numbers[0] in chunk.pictures:
        batch[PICTURES] = chunk.pictures[numbers[0]]
    return batch
