"""Replaces an attribute of a live object for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


def watched(method: Callable[..., Any], look: Callable[..., None]) -> Callable[..., Any]:
    """A wrapper of `method` that first shows each call's arguments to `look`."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        look(*args, **kwargs)
        return method(*args, **kwargs)

    return wrapper
