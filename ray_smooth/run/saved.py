"""What a stored result depends on, and the one judge of whether a run may use it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar

from ray_smooth.utils.files import changed_files
from ray_smooth.utils.records import Record, StageRecord, saved_record, write_record

R = TypeVar("R", bound=StageRecord)
Status = Literal["fresh", "missing", "damaged", "stale", "other_settings"]


@dataclass(frozen=True)
class Origin:
    """All that a result depends on."""

    # The user's choices. A finished result of other inputs is replaced only with overwrite=true.
    inputs: Mapping[str, Any]
    # Digests of what it was built from. If one changes, the result is stale and is redone.
    # None stands for something that is unknown, or is no longer there to compare with.
    built_from: Mapping[str, str | None] = field(default_factory=dict)
    # The inputs that count as unchanged where a record has them as unknown.
    presumed: frozenset[str] = frozenset()

    def plus(self, inputs: Mapping[str, Any], **built_from: str | None) -> Self:
        """The origin of something that is made from this result."""
        built_from = {**self.built_from, **built_from}
        return replace(self, inputs={**self.inputs, **inputs}, built_from=built_from)

    def record(self) -> Record:
        return {"inputs": self.inputs, "built_from": self.built_from}

    def changes(self, record: StageRecord) -> str:
        """Names the inputs that differ from the record's, if any do."""
        theirs, ours = record.inputs, self.inputs
        keys = {*theirs, *ours} - {key for key in self.presumed if theirs.get(key, "") is None}
        changed = sorted(key for key in keys if theirs.get(key) != ours.get(key))
        return f"changed: {', '.join(changed)}" if changed else ""

    def outdates(self, record: StageRecord) -> bool:
        return any(
            digest and record.built_from.get(name, "") not in (None, digest)
            for name, digest in self.built_from.items()
        )


class Saved(Generic[R]):
    """A stage's result, judged by its record at `path`. It reads the record and its files once.

    `origin` is a function, since a result's origin changes as the stages before it run.
    """

    def __init__(self, path: Path, kind: type[R], origin: Callable[[], Origin]) -> None:
        self.path, self._kind, self.origin = path, kind, origin
        self.notes: list[str] = []  # of the stage's present run, to be saved with its result

    def status(self) -> Status:
        if self.record is None:
            return "damaged" if self.path.exists() else "missing"
        if self.changes():
            return "other_settings"
        if self.origin().outdates(self.record):
            return "stale"
        return "fresh" if self.is_intact else "damaged"

    def load(self) -> R | None:
        """The record, if the result is fresh."""
        return self.record if self.status() == "fresh" else None

    def save(self, content: Mapping[str, Any]) -> None:
        write_record(self.path, self.header() | dict(content))
        self.look_again()

    def header(self) -> Record:
        """What a record starts with, for a stage that writes it along with other files."""
        return self.origin().record() | ({"notes": self.notes} if self.notes else {})

    def look_again(self) -> None:
        """Forget what has been read. Call it once the files have been replaced."""
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(self, name)

    def changes(self) -> str:
        return self.origin().changes(self.record) if self.record else ""

    @cached_property
    def record(self) -> R | None:
        """The record whatever its origin, unless it is missing or damaged."""
        return saved_record(self.path, self._kind)

    @cached_property
    def is_intact(self) -> bool:
        """Whether the files that the record lists are as they were written."""
        assert self.record
        return not changed_files(self.path.parent, self.record.files or {})
