"""Opens users' text files, whatever byte-order mark and line ends they have."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ray_smooth.errors import SmoothError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark is its first half
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as raw:
            head = raw.read(4096)
        encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
        if encoding is None and b"\0" in head:
            raise SmoothError(f"{path} is not text: it holds zero bytes. Save it as UTF-8.")
        with path.open(encoding=encoding or "utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise SmoothError(
            f"{path} is not valid {error.encoding} ({error.reason}). Save it as UTF-8."
        ) from None
    except OSError as error:
        raise SmoothError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SmoothError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise SmoothError(f"{path} must hold a JSON object.")
    return content
