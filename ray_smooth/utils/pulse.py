"""Lets long work show that it is getting on, so that it is not taken for hung."""

import time
from collections.abc import Callable

_SECONDS = 1.0  # between two reports, at least

_report: Callable[[], None] | None = None
_next_report = 0.0


def report_to(report: Callable[[], None]) -> None:
    """Have this process call `report` as it gets on."""
    global _report
    _report = report


def step_done() -> None:
    """Say that a step has been finished. It is cheap enough for an inner loop."""
    global _next_report
    if _report and (now := time.monotonic()) >= _next_report:
        _next_report = now + _SECONDS
        _report()
