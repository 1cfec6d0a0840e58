"""Tells the files that ray-smooth wrote into an output folder from the user's own."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ray_smooth.errors import SmoothError
from ray_smooth.utils.records import digest
from ray_smooth.utils.upgrade import MARK

CARD = "README.md"

_RECORD_START = f'{{\n "{MARK}": '.encode()
_RECORD_KEYS = {"inputs", "applied", "settings", "runs"}  # each of our records has one
_END_BYTES = 1 << 16
_CHECKSUM = "Checksum, so that no run replaces your edits: "
_COMMENTS = {".py": ("#", ""), ".md": ("<!--", " -->")}


def refuse_foreign(paths: Iterable[Path]) -> None:
    """Raise if one of these files is the user's. Not even `overwrite` replaces such a file."""
    for path in paths:
        if not is_ours(path):
            raise foreign(path)


def foreign(path: Path) -> SmoothError:
    return SmoothError(
        f"{path} exists, and ray-smooth has no record of writing it. "
        "Move it, or choose another output_dir."
    )


def with_checksum(text: str, path: Path) -> str:
    """The text for a file that the user may edit, with a comment that shows whether they have."""
    start, end = _COMMENTS[path.suffix]
    return f"{text}\n{start} {_CHECKSUM}{digest(text)}{end}\n"


def is_unedited(path: Path) -> bool:
    """Whether a file is absent, or is as `with_checksum` made it."""
    if not path.is_file():
        return not os.path.lexists(path)
    text = path.read_text("utf-8", "replace")
    body = text.rpartition(f"\n{_COMMENTS[path.suffix][0]} {_CHECKSUM}")[0]
    return text == with_checksum(body, path)


def is_ours(path: Path) -> bool:
    """Whether replacing a file loses nothing of the user's: it is absent, empty or has our mark."""
    if not path.is_file():
        return not os.path.lexists(path)
    with path.open("rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(path.stat().st_size - _END_BYTES, 0))
        end = file.read()
    if not start.strip(b"\0 \n{}"):
        return True
    if path.suffix == ".html":
        return b"<title>ray-smooth" in start
    if path.suffix != ".json":
        return MARK.encode() in start + end  # in the metadata of safetensors or Parquet
    if _RECORD_START.startswith(start[: len(_RECORD_START)]):
        return True
    with suppress(ValueError, TypeError, RecursionError):  # another tool may have laid it out anew
        keys = set(json.loads(path.read_bytes()))
        return MARK in keys and bool(keys & _RECORD_KEYS)
    return False
