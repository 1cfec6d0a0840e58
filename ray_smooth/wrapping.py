"""Replaces an attribute of a live object for a while."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_INHERITED = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is _INHERITED else setattr(owner, name, before)


def watched(owner: Any, method: str, look: Callable[..., None]) -> AbstractContextManager[None]:
    """`look` gets the arguments of each call, before the method does."""
    original = getattr(owner, method)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        look(*args, **kwargs)
        return original(*args, **kwargs)

    return replaced(owner, method, wrapper)
