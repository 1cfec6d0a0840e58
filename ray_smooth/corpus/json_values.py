"""Streams the records of JSON Lines, or of a JSON array, each with its line."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ray_smooth.corpus.fields import BadRecord, too_deep
from ray_smooth.errors import SmoothError
from ray_smooth.utils.text import open_text

RECORD_CHARACTERS = 1 << 26

_BLOCK = 1 << 20
_ONE_RECORD = re.compile(r'\[\s*(\d|\{\s*"(role|from)"\s*:)')
_LIST_OF_RECORDS = re.compile(r'\[\s*([\[\]{"]|$)')
_LINE_END = re.compile(r"[ \t]*(\n|$)")
_NOT_SPACE = re.compile(r"[^ \t\n\r\ufeff]")  # joined files have a byte-order mark each


class _Repeated(ValueError):
    pass


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise _Repeated(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_once)


def json_values(path: Path) -> Iterator[tuple[str, Any]]:
    """A broken line gives a BadRecord as its value."""
    with open_text(path, lenient=True) as file:
        stream = _Stream(path, file)
        while first := stream.peek():
            if first == "[" and stream.starts_list_of_records():
                yield from stream.elements()
            else:
                yield stream.record()


class _Stream:
    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._text, self._at, self._line = "", 0, 1
        self._column = 0
        self._next_record: re.Pattern[str] | None = None

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._more():
                return ""
        self._move(found.start())
        return found[0]

    def starts_list_of_records(self) -> bool:
        """False for a list of token ids or of messages, which is one record."""
        if len(self._text) - self._at < 4096:
            self._more()
        is_list = _LIST_OF_RECORDS.match(self._text, self._at)
        return bool(is_list) and not _ONE_RECORD.match(self._text, self._at)

    def elements(self) -> Iterator[tuple[str, Any]]:
        self._move(self._at + 1)
        while (mark := self.peek()) != "]":
            if not mark:
                raise SmoothError(f"{self._where()}: the file ends before its list does.")
            try:
                yield self.value()
            except BadRecord as error:  # within a list, nothing tells where the next record starts
                raise SmoothError(str(error)) from None
            if (mark := self.peek()) == ",":
                self._move(self._at + 1)
            elif mark not in ("]", ""):
                raise SmoothError(f"{self._where()} is not JSON (a comma or ] must come here).")
        self._move(self._at + 1)

    def record(self) -> tuple[str, Any]:
        """The next value at the top of the file, or its fault. Reading goes on at the next one."""
        where = self._where()
        # A line that is indented further than the file's first record lies inside a record.
        self._next_record = self._next_record or re.compile(
            rf"\n[ \t]{{0,{self._column}}}[^\s\]}}]"
        )
        try:
            value = self.value()[1]
            if not isinstance(value, dict | list) and not _LINE_END.match(self._text, self._at):
                raise BadRecord(f"{where} is not JSON (it lacks its start).", "not JSON")
        except BadRecord as error:
            while not (found := self._next_record.search(self._text, self._at)):
                self._move(max(self._text.rfind("\n"), len(self._text) - 1024, self._at))
                if not self._more():
                    break
            self._move(found.start() if found else len(self._text))
            return where, error
        return where, value

    def value(self) -> tuple[str, Any]:
        where = self._where()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut and len(self._text) - self._at > RECORD_CHARACTERS:
                    raise too_long(where) from None
                if not (cut and self._more()):
                    lines = self._text.count("\n", self._at, error.pos)
                    at = f", on line {self._line + lines}" if lines else ""
                    raise BadRecord(f"{where} is not JSON ({error.msg}{at}).", "not JSON") from None
            except _Repeated as error:
                raise BadRecord(f'{where} has the key "{error}" twice. Keep one.') from None
            except RecursionError:
                raise too_deep(where) from None
            except ValueError as error:
                raise BadRecord(f"{where} is not JSON ({error}).", "not JSON") from None
            else:
                if end - self._at > RECORD_CHARACTERS:
                    raise too_long(where)
                self._move(end)
                return where, value

    def _more(self) -> bool:
        """Read more text. What is held doubles, so a long record is parsed only a few times."""
        rest = self._text[self._at :]
        block = self._file.read(max(_BLOCK, min(len(rest), RECORD_CHARACTERS + 32 - len(rest))))
        if block:
            self._text, self._at = rest + block, 0
        return bool(block)

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        last = self._text.rfind("\n", self._at, to)
        self._column = to - last - 1 if last >= 0 else self._column + to - self._at
        self._at = to

    def _where(self) -> str:
        return f"{self._path}, line {self._line}"


def too_long(where: str) -> SmoothError:
    return SmoothError(
        f"{where} starts a record of more than {RECORD_CHARACTERS:,} characters, which is the "
        "limit. Write one record on each line, or a list of them at the top of the file."
    )
