"""A mapping whose values stay compressed until read, for a task that takes them in turn."""

import pickle
import zlib
from collections.abc import Iterator, Mapping
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Packed(Mapping[K, V]):
    """Each read makes a new copy. Tensors' names repeat so much that they compress very well."""

    def __init__(self, values: Mapping[K, V]) -> None:
        self._pickled = {key: zlib.compress(pickle.dumps(value)) for key, value in values.items()}

    def __getitem__(self, key: K) -> V:
        return pickle.loads(zlib.decompress(self._pickled[key]))

    def __iter__(self) -> Iterator[K]:
        return iter(self._pickled)

    def __len__(self) -> int:
        return len(self._pickled)
