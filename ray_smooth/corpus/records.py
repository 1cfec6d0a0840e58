"""Recognizes what a record holds: text, a chat, a prompt with its answer, or token ids."""

import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ray_smooth.corpus import beside
from ray_smooth.corpus.beside import ANSWERS, OTHER_ANSWERS
from ray_smooth.corpus.fields import BadRecord, Fields, plain_key, strings
from ray_smooth.corpus.messages import (
    Message,
    link_calls,
    read_messages,
    says,
)

_ENVELOPES = ("body", "request", "input")  # of a request that was logged or batched
_PROSE = re.compile(r"[^\W\d]\W?\s+\W?[^\W\d]|[^\W\x00-\u024f]{2}")  # two words, or another script


@dataclass
class Record:
    """One example, as `text`, `messages` or `ids`. A prompt and its answer have `parts` too."""

    fields: Fields
    text: str | None = None
    messages: list[Message] | None = None
    ids: list[int] | None = None
    may_be_padded: bool = False  # ids that came without a mask
    parts: tuple[str, str] | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template
    remarks: list[str] = field(default_factory=list)  # what was left out of it

    @property
    def where(self) -> str:
        return self.fields.where

    @property
    def empty(self) -> bool:
        said = any(m.text.strip() or m.calls or m.reasoning for m in self.messages or ())
        return not (said or self.ids or (self.text or "").strip())

    def drop_answer(self) -> bool:
        """Take off a chat's last answer, if it has one. Returns whether a prompt is left."""
        if not any(message.role != "assistant" for message in self.messages or ()):
            return False
        assert self.messages
        while self.messages[-1].role == "assistant":
            self.messages.pop()
        return True

    def unread_text(self) -> Iterator[str]:
        """The keys whose text is neither read nor a copy of what is."""
        said = "\n".join([self.text or "", *(message.text for message in self.messages or ())])
        for key, value in self.fields.unread():
            is_answer = plain_key(key) in (*ANSWERS, *OTHER_ANSWERS)
            try:
                texts = [text.strip() for text in strings(self.where, value)]
            except BadRecord:  # too deep to look at, which is no fault in a field that is not read
                yield key
                continue
            is_label = is_answer and not beside.turns_of(value) and value not in (None, [], {})
            if is_label and not texts:  # it holds only numbers
                texts = [str(value)]
            if any((is_label or _PROSE.search(text)) and text not in said for text in texts):
                yield key


def _text(fields: Fields, key: str) -> Record:
    return Record(fields, fields.text(key))


def _translation(fields: Fields, key: str) -> Record:
    return Record(fields, fields.text(key), parts=(fields.text(key), fields.text("target")))


def _list(fields: Fields, key: str) -> Record:
    """Token ids, or messages."""
    items, where = fields.items(key), fields.where
    if all(type(item) is int for item in items):
        if not (mask := fields.items("attention_mask")):
            return Record(fields, ids=items, may_be_padded=True)
        if len(mask) != len(items):
            raise BadRecord(f'{where}: "attention_mask" and "{key}" differ in length.')
        return Record(fields, ids=[item for item, real in zip(items, mask, strict=True) if real])
    if not all(isinstance(item, dict) for item in items):
        raise BadRecord(
            f'{where}: "{key}" must list whole numbers, or messages: {reprlib.repr(items)}.'
        )
    record = Record(fields)
    if not (messages := read_messages(where, items, record.remarks)):
        return record
    if key in ("prompt", "input"):
        messages = beside.answered(fields, record.remarks, messages, ANSWERS, OTHER_ANSWERS)
    elif messages[-1].role != "assistant":
        messages = beside.answered(fields, record.remarks, messages, (), (*ANSWERS, *OTHER_ANSWERS))
    return _chat(record, messages)


def _prompt(fields: Fields, key: str) -> Record:
    return _exchange(fields, fields.text(key))


def _instruction(fields: Fields, key: str) -> Record:
    prompt = "\n\n".join(filter(None, map(fields.text, (key, "input", "context"))))
    return _exchange(fields, prompt)


@dataclass(frozen=True)
class _Shape:
    key: str
    read: Callable[[Fields, str], Record]
    partners: tuple[str, ...] = ()  # one of these keys must stand beside it
    rank: int = 0  # two shapes of rank 0 in one record are an error. Of the others, the first wins


_SHAPES = (
    _Shape("applied_message", _text),
    _Shape("text", _text),
    _Shape("input_ids", _list),
    _Shape("token_ids", _list),
    _Shape("messages", _list),
    _Shape("conversations", _list),
    _Shape("conversation", _list),
    _Shape("instruction", _instruction),
    _Shape("prompt", _prompt, ANSWERS),
    _Shape("input", _prompt, ANSWERS),
    _Shape("source", _translation, ("target",), rank=1),
    _Shape("prompt", _prompt, rank=1),
    _Shape("tokens", _list, rank=1),
    # When data.column names a key of rank 2, that key alone is read.
    _Shape("input", _prompt, (*OTHER_ANSWERS, "instructions", "model", "tools"), rank=2),
    _Shape("query", _prompt, rank=2),
    _Shape("question", _prompt, rank=2),
    _Shape("problem", _prompt, rank=2),
    _Shape("chosen", _text, rank=2),
)
_SHAPE_KEYS = {shape.key for shape in _SHAPES}
_READ_KEYS = {
    *_SHAPE_KEYS,
    *(partner for shape in _SHAPES for partner in shape.partners),
    *_ENVELOPES,
    *beside.KEYS,
    *("attention_mask", "context", "history"),
}


def is_known(key: str, column: str | None) -> bool:
    """Whether a table's column of this name can hold the record's text."""
    return plain_key(key) == plain_key(column) if column else plain_key(key) in _SHAPE_KEYS


def is_read(key: str, column: str | None) -> bool:
    """Whether any shape of record reads this key."""
    return is_known(key, column) or plain_key(key) in _READ_KEYS


def has_shape(value: Any, column: str | None) -> bool:
    if not isinstance(value, Mapping):
        return False
    fields = Fields("", value)
    return plain_key(column) in fields.keys if column else bool(_matching(fields))


def recognize(where: str, value: Any, column: str | None) -> Record:
    if isinstance(value, str | list) and not column:
        value = {"text" if isinstance(value, str) else "messages": value}
    if not isinstance(value, Mapping):
        raise BadRecord(
            f'{where} holds {reprlib.repr(value)}. Write objects, as {{"text": "..."}}.'
        )
    fields = Fields(where, value)
    if opened := _opened(fields, column):
        fields, column = opened, None
    shape = _named_shape(fields, column) if column else _shape(fields)
    holds = fields.peek(shape.key)
    is_list = isinstance(holds, list) and bool(holds)
    return (_list if is_list else _text if holds == [] else shape.read)(fields, shape.key)


def _matching(fields: Fields) -> list[_Shape]:
    keys = set(fields.keys)
    if any(isinstance(fields.content[key], dict) for key in fields.keys.get("text", ())):
        keys.remove("text")  # the Responses API has its options for the answer's form there
    return [s for s in _SHAPES if s.key in keys and (not s.partners or keys & set(s.partners))]


def _opened(fields: Fields, column: str | None) -> Fields | None:
    """A record that holds a whole request under one key, with that request's keys as its own."""
    for key in [plain_key(column)] if column else _ENVELOPES:
        if has_shape(request := fields.peek(key), None):
            rest = {k: v for k, v in fields.content.items() if k not in fields.keys[key]}
            if column or not has_shape(rest, None):
                return Fields(fields.where, {**rest, **request})
    return None


def _named_shape(fields: Fields, column: str) -> _Shape:
    key = plain_key(column)
    if key not in fields.keys:
        raise BadRecord(
            f"{fields.where} has the keys {list(fields.content)}, and data.column is {column!r}.",
            "of no known shape",
        )
    named = (s for s in _matching(fields) if s.key == key and s.rank < 2)
    return next(named, _Shape(key, _text))


def _shape(fields: Fields) -> _Shape:
    matching = _matching(fields)
    if not matching:
        raise BadRecord(
            f"{fields.where} has the keys {list(fields.content)[:20]}. It needs text, messages, "
            "conversations, instruction, prompt and completion, input and output, or input_ids. "
            "Or name its column in data.column.",
            "of no known shape",
        )
    found = {shape.key: shape for shape in matching if not shape.rank}
    if not found:
        return matching[0]
    filled = [key for key in found if fields.peek(key) not in (None, "", [])] or list(found)[:1]
    if "instruction" in found and "input" in filled:
        filled = ["instruction" if key == "input" else key for key in filled]
    if len(set(filled)) > 1 and filled[0] != "applied_message":
        raise BadRecord(
            f'{fields.where} has both "{filled[0]}" and "{filled[1]}". '
            "Choose one with data.column.",
            "of two shapes",
        )
    return found[filled[0]]


def _exchange(fields: Fields, prompt: str) -> Record:
    record, history = Record(fields), fields.items("history")
    pairs = [list(pair) if isinstance(pair, list | tuple) else [] for pair in history]
    if not all(list(map(type, pair)) == [str, str] for pair in pairs):
        raise BadRecord(f'{fields.where}: "history" must list pairs of a prompt and its answer.')
    texts = [*(text for pair in pairs for text in pair), prompt]
    turns = [says(("user", "assistant")[number % 2], text) for number, text in enumerate(texts)]
    messages = beside.answered(fields, record.remarks, turns, ANSWERS, OTHER_ANSWERS)
    record.parts = prompt, "".join(message.text for message in messages[len(turns) :])
    return _chat(record, messages)


def _chat(record: Record, messages: list[Message]) -> Record:
    """Complete a record from its messages, and the keys that may stand beside them."""
    fields = record.fields
    record.messages = beside.with_system(fields, messages)
    link_calls(record.messages)
    record.tools, record.variables = beside.tools_and_variables(fields)
    return record
