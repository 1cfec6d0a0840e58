"""Ends the command at Ctrl-C and at SIGTERM, even if a library swallows the first exception."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_REPEAT_SECONDS = 0.5


@contextmanager
def insistent_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt or SystemExit at a signal, and again until it leaves the block.

    Python drops an exception that is raised within a finalizer, such as that of Ray's references.
    """

    def stop(number: int, _: object) -> None:
        def again(*_: object) -> None:
            if not _is_stopping():
                raise _exception(number)

        sys.unraisablehook = lambda _: None  # which would print a dropped one's traceback
        signal.signal(signal.SIGALRM, again)
        signal.setitimer(signal.ITIMER_REAL, _REPEAT_SECONDS, _REPEAT_SECONDS)
        raise _exception(number)

    signal.signal(signal.SIGTERM, stop)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as for a job in the background
        signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def _is_stopping() -> bool:
    """Whether the main thread is cleaning up after such an exception, and must not be cut short."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt | SystemExit):
        error = error.__context__
    return error is not None
