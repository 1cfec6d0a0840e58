"""A mapping whose values stay pickled until they are read, for a task that takes them in turn."""

import pickle
from collections.abc import Iterator, Mapping
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Packed(Mapping[K, V]):
    """Each read makes a new copy. A plan's sites take about a quarter of their memory this way."""

    def __init__(self, values: Mapping[K, V]) -> None:
        self._pickled = {key: pickle.dumps(value) for key, value in values.items()}

    def __getitem__(self, key: K) -> V:
        return pickle.loads(self._pickled[key])

    def __iter__(self) -> Iterator[K]:
        return iter(self._pickled)

    def __len__(self) -> int:
        return len(self._pickled)
