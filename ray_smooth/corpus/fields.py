"""Reads the fields of one record or message, and says what is wrong with a bad one."""

import ast
import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from ray_smooth.errors import SmoothError

NESTING = 64

Rows = Iterator[tuple[str, Any]]  # each value with its place. A value may be a BadRecord

_SURROGATE = re.compile("[\ud800-\udfff]")


class BadRecord(SmoothError):
    """A fault that spoils only one record. `data.on_error=skip` counts these by `cause`."""

    def __init__(self, message: str, cause: str = "malformed") -> None:
        super().__init__(message)
        self.cause = cause


def too_deep(where: str) -> BadRecord:
    return BadRecord(f"{where} nests more than {NESTING} levels deep, which is the limit.")


@lru_cache(maxsize=4096)
def plain_key(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


class Fields:
    """An object's values, however its keys are cased. A null counts as absent."""

    def __init__(self, where: str, content: Mapping[Any, Any]) -> None:
        self.where, self.content = where, content
        self.keys: dict[str, list[Any]] = {}
        self.read: set[str] = set()
        for key in content:
            self.keys.setdefault(plain_key(str(key)), []).append(key)

    def peek(self, key: str) -> Any:
        """A value, which does not count as read for that."""
        spellings = self.keys.get(key, ())
        if len(spellings) > 1:
            raise BadRecord(f'{self.where} spells "{key}" in two ways. Keep one.')
        return self.content[spellings[0]] if spellings else None

    def get(self, key: str) -> Any:
        self.read.add(key)
        if isinstance(value := self.peek(key), BadRecord):  # a table's cell that cannot be read
            raise value
        return value

    def unread(self) -> Iterator[tuple[str, Any]]:
        for key, spellings in self.keys.items():
            if key not in self.read:
                yield from ((str(spelling), self.content[spelling]) for spelling in spellings)

    def text(self, key: str) -> str:
        value = self.get(key)
        if isinstance(value, list) and all(isinstance(part, dict) for part in value):
            if any(not isinstance(part.get("text"), str) for part in value):
                raise BadRecord(f'{self.where}: "{key}" has a part that is not text.')
            value = "".join(part["text"] for part in value)
        if value is not None and not isinstance(value, str):
            raise BadRecord(f'{self.where}: "{key}" must be a string, not {reprlib.repr(value)}.')
        return checked(self.where, value or "")

    def items(self, key: str) -> list[Any]:
        return self._container(key, list, "a list") or []

    def mapping(self, key: str) -> dict[str, Any]:
        return self._container(key, dict, "an object") or {}

    def _container(self, key: str, kind: type, name: str) -> Any:
        value = self.get(key)
        if isinstance(value, str):  # as a table's cell holds it
            try:
                value = parse(value) if value.strip() else None
            except ValueError as error:
                raise BadRecord(f'{self.where}: "{key}" is not {name} in JSON ({error}).') from None
        if value is not None and not isinstance(value, kind):
            raise BadRecord(f'{self.where}: "{key}" must be {name}, not {reprlib.repr(value)}.')
        return value


def parse(text: str) -> Any:
    """Parse JSON, or a Python literal as pandas writes one. Raises ValueError for anything else."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise ValueError(error) from None


def checked(where: str, text: str) -> str:
    if not text.isascii() and _SURROGATE.search(text):
        raise BadRecord(
            f"{where} is not valid utf-8, or holds half of a surrogate pair. Save it as UTF-8.",
            "not Unicode",
        )
    return text


def strings(where: str, value: Any, depth: int = 0) -> Iterator[str]:
    """Every string among the values, however deep."""
    if depth > NESTING:
        raise too_deep(where)
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(where, item, depth + 1)


def without_nulls(where: str, value: Any, kept: tuple[str, ...] = (), depth: int = 0) -> Any:
    """Drop the nulls of objects, but for the keys `kept`. Arrow gives each object all keys."""
    if depth > NESTING:
        raise too_deep(where)
    if isinstance(value, list):
        return [without_nulls(where, item, kept, depth + 1) for item in value]
    if isinstance(value, dict):
        return {
            key: without_nulls(where, item, kept, depth + 1)
            for key, item in value.items()
            if item is not None or key in kept
        }
    return value
