"""The errors that ray-smooth raises on purpose."""

import difflib
from collections.abc import Iterable


class SmoothError(Exception):
    """A failure with a known cause. The message names the cause and the cure."""


class GateError(SmoothError):
    """The smoothed model does not compute what the original does."""


def nearest(word: str, known: Iterable[str]) -> str:
    """The known words that are most like `word`, joined for an error message."""
    return ", ".join(difflib.get_close_matches(word, sorted(known), n=3, cutoff=0))
