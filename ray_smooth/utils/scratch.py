"""Temporary folders that a later run clears away if their process is killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _LOCK = "ray-smooth-", ".ray-smooth-lock"


@contextmanager
def scratch(kind: str) -> Iterator[Path]:
    """A new temporary folder, which is locked for as long as the block runs."""
    _clear_abandoned()
    with tempfile.TemporaryDirectory(prefix=f"{_PREFIX}{kind}-") as name:
        folder = Path(name)
        with (folder / f"{_LOCK}.new").open("w") as lock:
            with suppress(OSError):  # without locks, the folder is never taken for abandoned
                fcntl.flock(lock, fcntl.LOCK_EX)
                Path(lock.name).rename(folder / _LOCK)  # only now may others try the lock
            yield folder


def _clear_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), (folder / _LOCK).open("r+") as lock:
            if folder.lstat().st_uid == os.getuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)  # it removes links, and does not follow them
