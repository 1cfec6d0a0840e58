"""The time that a chat template sees."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass
class Clock:
    """It stands still, so that a template that prints the date gives the same tokens each day."""

    time: datetime = field(default_factory=lambda: datetime.now())
    was_read: bool = False

    def strftime(self, pattern: str) -> str:
        self.was_read = True
        return self.time.strftime(pattern)
