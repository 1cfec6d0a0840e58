"""Recognizes what a record holds: text, a chat, a prompt with its answer, or token ids."""

import json
import re
import reprlib
from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ray_smooth.corpus.json_values import NESTING, too_deep
from ray_smooth.errors import SmoothError

_ANSWERS = ("completion", "response", "output")
# Each shape's first key, and the keys of which one must stand beside it.
_SHAPES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("applied_message", "text", "input_ids", "token_ids"), ()),
    **dict.fromkeys(("messages", "conversations", "conversation", "instruction"), ()),
    **dict.fromkeys(("prompt", "input"), _ANSWERS),
}
_FALLBACKS: dict[str, tuple[str, ...]] = {"source": ("target",), "prompt": (), "tokens": ()}
_LISTS = ("input_ids", "token_ids", "tokens", "messages", "conversations", "conversation")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Record:
    """One example, as `text`, `messages` or `ids`. A prompt and its answer have `parts` too."""

    where: str
    text: str | None = None
    messages: list[dict[str, Any]] | None = None
    ids: list[int] | None = None
    parts: tuple[str, str] | None = None
    tools: list[Any] | None = None

    @property
    def empty(self) -> bool:
        said = any(m["content"].strip() or m.get("tool_calls") for m in self.messages or ())
        return not (said or self.ids or (self.text or "").strip())


@lru_cache(maxsize=4096)
def plain_key(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def is_known(key: str, column: str | None) -> bool:
    return plain_key(key) in ([plain_key(column)] if column else (*_SHAPES, *_FALLBACKS))


def recognize(where: str, value: Any, column: str | None) -> Record:
    if isinstance(value, str | list) and not column:
        value = {"text" if isinstance(value, str) else "messages": value}
    if not isinstance(value, dict):
        raise SmoothError(
            f'{where} holds {reprlib.repr(value)}. Write objects, as {{"text": "..."}}.'
        )
    fields = _Fields(where, value)
    key = plain_key(column) if column else _shape(fields)
    if key not in fields.keys:
        raise SmoothError(f"{where} has the keys {list(value)}, and data.column is {column!r}.")
    if key in _LISTS or isinstance(fields.get(key), list):
        return _from_list(fields, key)
    if key == "source" and "target" in fields.keys:
        return Record(where, fields.text(key), parts=(fields.text(key), fields.text("target")))
    if key == "instruction":
        return _exchange(
            fields, "\n\n".join(filter(None, map(fields.text, (key, "input", "context"))))
        )
    if key == "prompt" or (key == "input" and fields.keys.keys() & _ANSWERS):
        return _exchange(fields, fields.text(key))
    return Record(where, fields.text(key))


def has_shape(value: Mapping[Any, Any], column: str | None) -> bool:
    keys = {plain_key(str(key)) for key in value}
    return (
        plain_key(column) in keys
        if column
        else bool(_matching(keys, _FALLBACKS | _SHAPES) or "prompt" in keys)
    )


class _Fields:
    """An object's values, however its keys are cased. A null counts as absent."""

    def __init__(self, where: str, content: Mapping[Any, Any]) -> None:
        self.where, self.content = where, content
        self.keys: dict[str, list[Any]] = {}
        for key in content:
            self.keys.setdefault(plain_key(str(key)), []).append(key)

    def get(self, key: str) -> Any:
        spellings = self.keys.get(key, ())
        if len(spellings) > 1:
            raise SmoothError(f'{self.where} spells "{key}" in two ways. Keep one.')
        return self.content[spellings[0]] if spellings else None

    def text(self, key: str) -> str:
        value = self.get(key)
        if isinstance(value, list) and all(isinstance(part, dict) for part in value):
            if any(not isinstance(part.get("text"), str) for part in value):
                raise SmoothError(f'{self.where}: "{key}" has a part that is not text.')
            value = "".join(part["text"] for part in value)
        if value is not None and not isinstance(value, str):
            raise SmoothError(f'{self.where}: "{key}" must be a string, not {reprlib.repr(value)}.')
        if value and not value.isascii() and _SURROGATE.search(value):
            raise SmoothError(f'{self.where}: "{key}" holds half of a surrogate pair.')
        return value or ""

    def items(self, key: str) -> list[Any]:
        value = self.get(key)
        if isinstance(value, str):  # as a table's cell holds it
            try:
                value = json.loads(value) if value.strip() else None
            except ValueError as error:
                raise SmoothError(f'{self.where}: "{key}" is no list in JSON ({error}).') from None
            except RecursionError:
                raise too_deep(self.where) from None
        if value is not None and not isinstance(value, list):
            raise SmoothError(f'{self.where}: "{key}" must be a list, not {reprlib.repr(value)}.')
        return value or []


def _matching(keys: Set[str], shapes: Mapping[str, tuple[str, ...]]) -> list[str]:
    return [
        k for k, partners in shapes.items() if k in keys and (not partners or keys & set(partners))
    ]


def _shape(fields: _Fields) -> str:
    keys = fields.keys.keys()
    found = _matching(keys, _SHAPES) or _matching(keys, _FALLBACKS)[:1]
    if not found:
        raise SmoothError(
            f"{fields.where} has the keys {list(fields.content)[:20]}. It needs text, messages, "
            "conversations, instruction, prompt and completion, input and output, or input_ids. "
            "Or name its column in data.column."
        )
    filled = [key for key in found if fields.get(key) not in (None, "", [])] or found[:1]
    if "instruction" in found and "input" in filled:
        filled = ["instruction" if key == "input" else key for key in filled]
    if len(set(filled)) > 1 and filled[0] != "applied_message":
        raise SmoothError(
            f'{fields.where} has both "{filled[0]}" and "{filled[1]}". Choose one with data.column.'
        )
    return filled[0]


def _from_list(fields: _Fields, key: str) -> Record:
    items, where = fields.items(key), fields.where
    if all(type(item) is int for item in items) and (items or key in _LISTS):
        mask = fields.items("attention_mask") or [1] * len(items)
        if len(mask) != len(items):
            raise SmoothError(f'{where}: "attention_mask" and "{key}" differ in length.')
        return Record(where, ids=[item for item, real in zip(items, mask, strict=True) if real])
    if not all(isinstance(item, dict) for item in items):
        raise SmoothError(
            f'{where}: "{key}" must list whole numbers, or messages: {reprlib.repr(items)}.'
        )
    answer = _answer(fields) if key in ("prompt", "input") else []
    return _chat(fields, [_message(_Fields(where, item)) for item in items] + answer)


def _answer(fields: _Fields) -> list[dict[str, Any]]:
    given = [key for key in _ANSWERS if fields.get(key)]
    if len(given) > 1:
        raise SmoothError(f'{fields.where} has both "{given[0]}" and "{given[1]}". Keep one.')
    if given and is_chat(items := fields.get(given[0])):
        return [_message(_Fields(fields.where, item)) for item in items]
    return [{"role": "assistant", "content": fields.text(key)} for key in given]


def is_chat(value: Any) -> bool:
    def is_turn(item: Any) -> bool:
        return isinstance(item, dict) and any(plain_key(key) in ("role", "from") for key in item)

    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def _message(turn: _Fields) -> dict[str, Any]:
    role = (turn.text("role") or turn.text("from")).strip().lower()
    if not role or not turn.keys.keys() & {"content", "value", "tool_calls"}:
        raise SmoothError(
            f'{turn.where} has a message with the keys {list(turn.content)}. It needs "role" and '
            '"content", or "from" and "value".'
        )
    rest = {key: turn.get(key) for key in turn.keys.keys() - {"role", "from", "content", "value"}}
    content = turn.text("content") or turn.text("value")
    return _without_nulls(turn.where, rest) | {"role": _ROLES.get(role, role), "content": content}


def _exchange(fields: _Fields, prompt: str) -> Record:
    history, answer = fields.items("history"), _answer(fields)
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in history):
        raise SmoothError(f'{fields.where}: "history" must list pairs of a prompt and its answer.')
    texts = [*(text for pair in history for text in pair), prompt]
    turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
    return _chat(fields, turns + answer, (prompt, "".join(turn["content"] for turn in answer)))


def _chat(
    fields: _Fields, messages: list[dict[str, Any]], parts: tuple[str, str] | None = None
) -> Record:
    if system := fields.text("system") or fields.text("system_prompt"):
        if not messages or messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif messages[0]["content"] != system:
            raise SmoothError(f"{fields.where} has two different system prompts. Keep one.")
    tools = _without_nulls(fields.where, fields.items("tools"))
    return Record(fields.where, messages=messages, parts=parts, tools=tools or None)


def _without_nulls(where: str, value: Any, depth: int = 0) -> Any:
    """Parquet gives every object the keys of all the others."""
    if depth > NESTING:
        raise too_deep(where)
    if isinstance(value, list):
        return [_without_nulls(where, item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {k: _without_nulls(where, v, depth + 1) for k, v in value.items() if v is not None}
    return value
