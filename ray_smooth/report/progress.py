"""A bar on a terminal, and a plain line now and then in a log."""

import logging
import sys
import time
from typing import Self

from tqdm import tqdm

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 15.0


class Progress:
    def __init__(self, stage: str, total: int, unit: str) -> None:
        self._stage, self._total, self._unit, self._done = stage, total, unit, 0
        self._start = self._logged = time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            self._bar = tqdm(
                desc=stage, total=total, unit=f" {unit}", unit_scale=total > 9999, leave=False
            )

    def advance(self, amount: int) -> None:
        self._done += amount
        now = time.monotonic()
        if self._bar is not None:
            self._bar.update(amount)
        elif now - self._logged >= _LOG_EVERY_SECONDS and 0 < self._done < self._total:
            self._logged = now
            left = (now - self._start) * (self._total / self._done - 1)
            share = 100 * self._done // self._total
            log.info("%s: %d%% of %s, %s left", self._stage, share, self._size(), duration(left))

    def _size(self) -> str:
        return size(self._total) if self._unit == "B" else f"{self._total:,} {self._unit}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        if error is None:
            log.info(
                "%s: %s in %s", self._stage, self._size(), duration(time.monotonic() - self._start)
            )


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else str(tqdm.format_interval(seconds))


def size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))
