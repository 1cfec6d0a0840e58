"""A stage's unfinished work, which the same command takes up again."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.storage import digest, read_record, write_record


class Journal:
    def __init__(self, folder: Path, inputs: Mapping[str, Any]) -> None:
        """Work that was done for other `inputs` is dropped."""
        self.folder, record = folder, folder / "journal.json"
        with suppress(SmoothError):
            if read_record(record).get("inputs") == digest(inputs):
                return
        self.discard()
        write_record(record, {"inputs": digest(inputs)})

    def has(self, task: str) -> bool:
        return self._mark(task).exists()

    def mark(self, task: str) -> None:
        """Call it once the task's files are on the disk."""
        self._mark(task).touch()

    def close(self) -> None:
        """From here on the work is being moved away, and must not be taken up again."""
        (self.folder / "journal.json").unlink(missing_ok=True)

    def discard(self) -> None:
        self.close()
        if self.folder.exists():
            shutil.rmtree(self.folder)
        with suppress(OSError):
            self.folder.parent.rmdir()  # unless another stage has work there

    def _mark(self, task: str) -> Path:
        return self.folder / f"done-{digest(task)}"
