"""Opens users' text files, whatever their compression, encoding and line ends."""

import io
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from isal import isal_zlib
from xopen import xopen

from ray_smooth.errors import SmoothError

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

_IsalError: Any = isal_zlib.error  # its stub calls it an instance

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
DAMAGE = (
    OSError,
    EOFError,
    zlib.error,
    _IsalError,
    lzma.LZMAError,
    ZstdError,
)


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file and undo its compression."""
    with (
        path.open("rb") as named,
        open(named.fileno(), "rb", closefd=False) as raw,  # xopen would believe a wrong suffix
        xopen(raw, "rb", threads=0) as file,
    ):
        yield file


@contextmanager
def open_text(path: Path, lenient: bool = False) -> Iterator[TextIO]:
    """Open a text file. Whatever goes wrong in reading it becomes an error that names it.

    If `lenient`, a byte that is not UTF-8 becomes half of a surrogate pair, for the caller to find.
    """
    try:
        with open_bytes(path) as raw:
            head = raw.read(4096)
        encoding = json.detect_encoding(head)
        if head.startswith(b"version https://git-lfs"):
            raise SmoothError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
        if encoding not in ("utf-16", "utf-32") and b"\0" in head:  # those two have a mark
            raise SmoothError(f"{path} is not text: it holds zero bytes. Save it as UTF-8.")
        try:
            with open_bytes(path) as raw:
                yield io.TextIOWrapper(raw, encoding, "surrogateescape" if lenient else "strict")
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
    with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding, errors="replace") as file:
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
    """Read a JSON object. `convert` gets each inner object as it is read."""
    try:
        content = json.loads(read_text(path), object_hook=convert)
    except (ValueError, RecursionError) as error:
        raise SmoothError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise SmoothError(f"{path} must hold a JSON object.")
    return content
