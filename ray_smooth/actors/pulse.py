"""Carries actors' signs of progress to the driver, through Ray's key-value store."""

import uuid

from ray.experimental import internal_kv

_NAMESPACE = b"ray-smooth"


class Pulse:
    """One for each group of actors."""

    def __init__(self) -> None:
        self._key = uuid.uuid4().hex.encode()

    def beat(self) -> None:
        internal_kv._internal_kv_put(self._key, uuid.uuid4().bytes, namespace=_NAMESPACE)

    def read(self) -> object:
        """A value that changes with each beat."""
        return internal_kv._internal_kv_get(self._key, namespace=_NAMESPACE)

    def close(self) -> None:
        internal_kv._internal_kv_del(self._key, namespace=_NAMESPACE)
