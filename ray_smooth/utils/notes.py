"""Notes for the user. Each goes to the log as it arises, and into the run's summary."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_hear: ContextVar[Callable[[str], None]] = ContextVar(
    "hear", default=logging.getLogger(__name__).warning
)


def note(*texts: str) -> None:
    for text in texts:
        _hear.get()(text)


@contextmanager
def collecting(silent: bool = False, into: list[str] | None = None) -> Iterator[list[str]]:
    """Lists the notes made within it, once each. They are also passed on, unless it is `silent`."""
    notes = [] if into is None else into
    pass_on, heard = _hear.get(), set()

    def hear(text: str) -> None:
        if text not in notes:  # which an inner collection may have added to
            notes.append(text)
        if not silent and text not in heard:
            heard.add(text)
            pass_on(text)

    token = _hear.set(hear)
    try:
        yield notes
    finally:
        _hear.reset(token)
