"""A stage's unfinished work, which the same command takes up again."""

import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.utils.records import digest, read_record, write_record


class Journal:
    def __init__(
        self, folder: Path, inputs: Mapping[str, Any], parts: Collection[str] = ()
    ) -> None:
        """Open the journal. Work for other `inputs`, or that lacks one of `parts`, is dropped."""
        self.folder, record = folder, folder / "journal.json"
        with suppress(SmoothError):
            if read_record(record).get("inputs") == digest(inputs) and all(
                (folder / part).exists() for part in parts
            ):
                return
        self.discard()
        write_record(record, {"inputs": digest(inputs)})

    def has(self, task: str) -> bool:
        return self._mark(task).exists()

    def mark(self, task: str) -> None:
        """Note that a task is done. Call it once the task's files are on the disk."""
        self._mark(task).touch()

    def file(self, name: str) -> Path:
        """A place for `keep`."""
        return self.folder / f"kept-{digest(name)}"

    def discard(self) -> None:
        discard(self.folder)

    def _mark(self, task: str) -> Path:
        return self.folder / f"done-{digest(task)}"


def discard(folder: Path) -> None:
    """Remove a journal. Its record goes first, in case the rest is cut short."""
    (folder / "journal.json").unlink(missing_ok=True)
    if folder.exists():
        shutil.rmtree(folder)
    with suppress(OSError):
        folder.parent.rmdir()  # unless another stage has work there
