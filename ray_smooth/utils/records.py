"""Atomic writes, digests and the JSON records of what a run stores."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ray_smooth.errors import SmoothError
from ray_smooth.utils.text import read_json
from ray_smooth.utils.upgrade import FORMAT_VERSION, MARK, NewerFormat, needs_checksum, upgrade

Record = dict[str, Any]
Listing = dict[str, dict[str, Any]]  # each file's size and digest, by its name within its folder
R = TypeVar("R", bound=BaseModel)

_TEMPORARY = re.compile(r"\..+\.[0-9a-f]{32}\.tmp")


class StageRecord(BaseModel, extra="allow"):
    """What every stage's record holds. `Origin` explains the first two fields."""

    inputs: Record
    built_from: dict[str, str | None] = {}
    files: Listing | None = {}  # None if they are unknown
    notes: list[str] = []

    @property
    def knows_scales(self) -> bool:
        """Whether it says which scales it was made with. If not, they may have been others."""
        return self.built_from.get("scales") is not None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path that becomes `path` once the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_unfinished(folder: Path) -> None:
    """What killed writers left, under our temporary names and those of safetensors."""
    for path in [*folder.rglob(".*.tmp"), *folder.rglob(".tmp*")]:
        with suppress(OSError):
            path.unlink()


def remove_temporaries(folder: Path) -> None:
    """What a kill left of our own, in a folder that may also hold the user's files."""
    for path in folder.glob(".*"):
        if _TEMPORARY.fullmatch(path.name):
            path.unlink(missing_ok=True)


def record_text(content: Mapping[str, Any]) -> str:
    record = {MARK: FORMAT_VERSION, **content}
    record.pop("checksum", None)  # of the record that the content was read from
    return json.dumps(record | {"checksum": digest(record)}, indent=1, allow_nan=False) + "\n"


def write_record(path: Path, content: Mapping[str, Any]) -> None:
    write_bytes(path, record_text(content).encode())


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(data)


def read_record(path: Path) -> Record:
    """Read a record of any format, as today's. Raises if it is damaged."""
    stored = read_json(path)
    written = stored.pop("checksum", None)
    record = upgrade(path, stored) | {"checksum": digest(stored)}
    if written != record["checksum"] and (written or needs_checksum(stored)):
        raise SmoothError(f"{path} is damaged: it does not match its checksum.")
    return record


def load_record(path: Path, kind: type[R]) -> R:
    try:
        return kind.model_validate(read_record(path), strict=True)
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise SmoothError(f"{path} is damaged: it lacks a valid {key}.") from None


def saved_record(path: Path, kind: type[R]) -> R | None:
    """The record, or None if it is missing or damaged."""
    try:
        return load_record(path, kind)
    except NewerFormat:
        raise
    except SmoothError:
        return None


def digest(value: Any) -> str:
    """A short fingerprint of JSON-like data."""
    return bytes_digest(json.dumps(value, sort_keys=True).encode())


def bytes_digest(data: bytes) -> str:
    return short_digest(hashlib.sha256(data))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return short_digest(hashlib.file_digest(file, "sha256"))


def short_digest(sha256: Any) -> str:
    return str(sha256.hexdigest()[:16])
