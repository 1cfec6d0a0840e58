"""Opens users' text files, whatever compression, byte-order mark and line ends they have."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ray_smooth.errors import SmoothError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError)

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark is its first half
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _zstd(path: Path, mode: str) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), "zstd"))


_OPENERS: dict[bytes, Callable[[Path, str], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd": _zstd,
}


def open_bytes(path: Path) -> Any:
    with path.open("rb") as raw:
        head = raw.read(10)
    return next((f for mark, f in _OPENERS.items() if re.match(mark, head)), open)(path, "rb")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with open_bytes(path) as raw:
            head = raw.read(4096)
        encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
        if head.startswith(b"version https://git-lfs"):
            raise SmoothError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
        if encoding is None and b"\0" in head:
            raise SmoothError(f"{path} is not text: it holds zero bytes. Save it as UTF-8.")
        encoding = encoding or "utf-8-sig"
        try:
            with io.TextIOWrapper(open_bytes(path), encoding) as file:
                yield file
        except UnicodeError as error:
            reason = getattr(error, "reason", error)
            raise SmoothError(
                f"{path}, line {_undecodable_line(path, encoding)} is not valid "
                f"{encoding.removesuffix('-sig')} ({reason}). Save the file as UTF-8."
            ) from None
    except DAMAGE as error:
        cause = getattr(error, "strerror", None) or f"it is truncated or damaged ({error})"
        raise SmoothError(f"Cannot read {path}: {cause}.") from None


def _undecodable_line(path: Path, encoding: str) -> int:
    line = 1
    with io.TextIOWrapper(open_bytes(path), encoding, errors="replace") as file:
        for block in iter(lambda: file.read(1 << 16), ""):
            before, found, _ = block.partition("\ufffd")
            line += before.count("\n")
            if found:
                break
    return line


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def read_json(path: Path, convert: Callable[[dict[str, Any]], Any] | None = None) -> dict[str, Any]:
    """`convert` gets each object as it is read."""
    try:
        content = json.loads(read_text(path), object_hook=convert)
    except (ValueError, RecursionError) as error:
        raise SmoothError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise SmoothError(f"{path} must hold a JSON object.")
    return content
