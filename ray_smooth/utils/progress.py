"""A bar on a terminal, and a plain line now and then in a log."""

import logging
import sys
import time
from collections.abc import Callable
from typing import Self

from tqdm import tqdm

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 15.0


class Progress:
    """Shows how far a stage is. `done` comes from an earlier run, and `publish` gets updates.

    A `quiet` one says only when it has ended.
    """

    def __init__(
        self,
        stage: str,
        total: int,
        unit: str,
        done: int,
        publish: Callable[[int, float], None],
        quiet: bool = False,
    ) -> None:
        self._stage, self._total, self._unit, self._publish = stage, total, unit, publish
        self._done = self._earlier = done
        self._start = self._logged = time.monotonic()
        self._bar, self._quiet = None, quiet
        publish(done, 0.0)
        if sys.stderr.isatty() and not quiet:
            self._bar = tqdm(
                desc=stage,
                total=total,
                initial=done,
                unit=f" {unit}",
                unit_scale=total > 9999,
                leave=False,
            )

    def advance(self, amount: int) -> None:
        self._done += amount
        now = time.monotonic()
        rate = (self._done - self._earlier) / max(now - self._start, 1e-9)
        self._publish(self._done, rate)
        if self._quiet:
            return
        if self._bar is not None:
            self._bar.update(amount)
        elif now - self._logged >= _LOG_EVERY_SECONDS and rate and self._done < self._total:
            self._logged = now
            left, share = (self._total - self._done) / rate, 100 * self._done // self._total
            log.info("%s: %d%% of %s, %s left", self._stage, share, self._size(), duration(left))

    def _size(self) -> str:
        return size(self._total) if self._unit == "B" else quantity(self._total, self._unit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        if error is None:
            taken = duration(time.monotonic() - self._start)
            saved = (
                f" ({100 * self._earlier // self._total}% saved earlier)" if self._earlier else ""
            )
            taken = "in the same walk" if self._quiet else f"in {taken}"
            log.info("%s: %s %s%s", self._stage, self._size(), taken, saved)


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else str(tqdm.format_interval(seconds))


def quantity(count: int, plural: str) -> str:
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))
