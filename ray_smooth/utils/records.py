"""Atomic writes, digests and format versions for everything that a run stores."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.utils.text import read_json

FORMAT_VERSION = 3  # of the JSON records. Those of version 1 list no files and have no checksum.
DATA_VERSION = 1  # of the Parquet and safetensors files

Record = dict[str, Any]

_TEMPORARY = re.compile(r"\..+\.[0-9a-f]{32}\.tmp")


class NewerFormat(SmoothError):
    """A later release wrote this file, so it must not be taken for a damaged one."""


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
    record = {"format_version": FORMAT_VERSION, **content}
    return json.dumps(record | {"checksum": digest(record)}, indent=1, allow_nan=False) + "\n"


def write_record(path: Path, content: Mapping[str, Any]) -> None:
    write_bytes(path, record_text(content).encode())


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(data)


def read_record(path: Path, required: Mapping[str, type] | None = None) -> Record:
    """Read a record of any format version. Raises if it is damaged, or lacks a `required` key."""
    record = read_json(path)
    checksum = record.pop("checksum", None)
    check_version(record.get("format_version"), path, FORMAT_VERSION)
    for key, kind in (required or {}).items():
        if not isinstance(record.get(key), kind):
            raise SmoothError(f"{path} is damaged: it lacks a valid {key}.")
    if (checksum or record["format_version"] != 1) and checksum != digest(record):
        raise SmoothError(f"{path} is damaged: it does not match its checksum.")
    return record


def saved_record(path: Path, required: Mapping[str, type]) -> Record | None:
    """The record, or None if it is missing or damaged."""
    try:
        return read_record(path, required)
    except NewerFormat:
        raise
    except SmoothError:
        return None


def check_version(version: object, path: Path, newest: int) -> None:
    if not str(version).isdecimal() or not int(str(version)):
        raise SmoothError(f"{path} was not written by ray-smooth: it has no format version.")
    if int(str(version)) > newest:
        raise NewerFormat(
            f"{path} has format version {version}, and this release reads up to version "
            f"{newest}. Upgrade ray-smooth."
        )


def digest(value: Any) -> str:
    """A short fingerprint of JSON-like data."""
    return bytes_digest(json.dumps(value, sort_keys=True).encode())


def bytes_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
