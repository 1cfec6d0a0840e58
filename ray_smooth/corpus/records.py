"""Recognizes what a record holds: text, a chat, a prompt with its answer, or token ids."""

import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ray_smooth.corpus.fields import BadRecord, Fields, plain_key, strings
from ray_smooth.corpus.messages import (
    MEDIA,
    Message,
    is_chat,
    link_calls,
    read_messages,
    read_tools,
    says,
)

_ANSWERS = ("completion", "response", "output")
_OTHER_ANSWERS = ("chosen", "preferred_output", "choices")  # read only where those are absent
_SOLUTIONS = ("answer", "solution")  # beside a prompt, these often hold only a short label
_SYSTEM = ("system", "system_prompt", "instructions")
_TOOLS = ("tools", "functions")
_VARIABLES = ("reasoning_effort", "enable_thinking", "is_ai_search", "documents")  # of a template
_VARIABLE_GROUPS = ("chat_template_kwargs", "apply_chat_template_kwargs")
_ENVELOPES = ("body", "request", "input")  # of a request that was logged or batched
_MEDIA_KEYS = {"images": "<image>", "videos": "<video>", "audios": "<audio>"}
_BESIDE = ("attention_mask", "context", "history", "extra_body", "reasoning")
UNDECODED = object()  # stands in a row for a column of images or the like
_PROSE = re.compile(r"[^\W\d]\W?\s+\W?[^\W\d]|[^\W\x00-\u024f]{2}")  # two words, or another script


@dataclass
class Record:
    """One example, as `text`, `messages` or `ids`. A prompt and its answer have `parts` too."""

    fields: Fields
    text: str | None = None
    messages: list[Message] | None = None
    ids: list[int] | None = None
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

    def unread_text(self) -> Iterator[str]:
        """The keys whose text is neither read nor a copy of what is."""
        said = "\n".join([self.text or "", *(message.text for message in self.messages or ())])
        for key, value in self.fields.unread():
            is_answer = plain_key(key) in (*_ANSWERS, *_OTHER_ANSWERS, *_SOLUTIONS)
            try:
                texts = [text.strip() for text in strings(self.where, value)]
            except BadRecord:  # too deep to look at, which is no fault in a field that is not read
                yield key
                continue
            bare_answer = is_answer and isinstance(value, str)
            if any((bare_answer or _PROSE.search(text)) and text not in said for text in texts):
                yield key


def _text(fields: Fields, key: str) -> Record:
    return Record(fields, fields.text(key))


def _translation(fields: Fields, key: str) -> Record:
    return Record(fields, fields.text(key), parts=(fields.text(key), fields.text("target")))


def _list(fields: Fields, key: str) -> Record:
    """Token ids, or messages."""
    items, where = fields.items(key), fields.where
    if all(type(item) is int for item in items):
        mask = fields.items("attention_mask") or [1] * len(items)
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
        messages = _answered(record, messages, _ANSWERS, _OTHER_ANSWERS)
    elif messages[-1].role != "assistant":
        messages = _answered(record, messages, (), (*_ANSWERS, *_OTHER_ANSWERS))
    return _chat(record, messages)


def _prompt(fields: Fields, key: str) -> Record:
    return _exchange(fields, fields.text(key), _OTHER_ANSWERS)


def _question(fields: Fields, key: str) -> Record:
    return _exchange(fields, fields.text(key), (*_OTHER_ANSWERS, *_SOLUTIONS))


def _instruction(fields: Fields, key: str) -> Record:
    prompt = "\n\n".join(filter(None, map(fields.text, (key, "input", "context"))))
    return _exchange(fields, prompt, _OTHER_ANSWERS)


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
    _Shape("prompt", _prompt, _ANSWERS),
    _Shape("input", _prompt, _ANSWERS),
    _Shape("source", _translation, ("target",), rank=1),
    _Shape("prompt", _prompt, rank=1),
    _Shape("tokens", _list, rank=1),
    # When data.column names a key of rank 2, that key alone is read.
    _Shape("input", _prompt, (*_OTHER_ANSWERS, "instructions", "model", "tools"), rank=2),
    _Shape("query", _question, rank=2),
    _Shape("question", _question, rank=2),
    _Shape("problem", _question, rank=2),
    _Shape("chosen", _text, rank=2),
)
_SHAPE_KEYS = {shape.key for shape in _SHAPES}
_READ_KEYS = {
    *_SHAPE_KEYS,
    *(partner for shape in _SHAPES for partner in shape.partners),
    *(*_SOLUTIONS, *_SYSTEM, *_TOOLS, *_VARIABLES, *_VARIABLE_GROUPS, *_ENVELOPES, *_BESIDE),
}


def is_known(key: str, column: str | None) -> bool:
    """Whether a table's column of this name can hold the record's text."""
    return plain_key(key) == plain_key(column) if column else plain_key(key) in _SHAPE_KEYS


def is_read(key: str, column: str | None) -> bool:
    """Whether any shape of record reads this key."""
    return is_known(key, column) or plain_key(key) in _READ_KEYS


def is_media(key: str) -> bool:
    return plain_key(key) in _MEDIA_KEYS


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


def _exchange(fields: Fields, prompt: str, other_answers: tuple[str, ...]) -> Record:
    record, history = Record(fields), fields.items("history")
    pairs = [list(pair) if isinstance(pair, list | tuple) else [] for pair in history]
    if not all(list(map(type, pair)) == [str, str] for pair in pairs):
        raise BadRecord(f'{fields.where}: "history" must list pairs of a prompt and its answer.')
    texts = [*(text for pair in pairs for text in pair), prompt]
    turns = [says(("user", "assistant")[number % 2], text) for number, text in enumerate(texts)]
    messages = _answered(record, turns, _ANSWERS, other_answers)
    record.parts = prompt, "".join(message.text for message in messages[len(turns) :])
    return _chat(record, messages)


def _answered(
    record: Record, asked: list[Message], usual: tuple[str, ...], others: tuple[str, ...]
) -> list[Message]:
    """The messages, with the answer that stands beside them.

    One of the `usual` keys must hold an answer. One of the `others` counts only if it does.
    """
    fields = record.fields
    given = [key for key in usual if key not in fields.read and fields.peek(key)]
    if len(given) > 1:
        raise BadRecord(f'{fields.where} has both "{given[0]}" and "{given[1]}". Keep one.')
    for key in (key for key in others if key not in fields.read):
        value = fields.peek(key)
        if (value and isinstance(value, str) and key != "choices") or _turns_of(value):
            given.append(key)
    if not given:
        return asked
    if not (turns := _turns_of(fields.get(given[0]))):
        return [*asked, says("assistant", fields.text(given[0]))]
    answer = read_messages(fields.where, turns, record.remarks)
    # A preference data set may give the whole chat as its answer.
    is_whole = given[0] == "chosen" and any(message.role == "user" for message in answer[:2])
    return answer if is_whole else asked + answer


def _turns_of(answer: Any) -> list[Any] | None:
    """The turns in an answer that is not plain text: messages, or a response of the API."""
    if is_chat(answer) or is_chat([answer]):
        return answer if isinstance(answer, list) else [answer]
    if isinstance(answer, list) and answer:  # the API's choices
        answer = answer[0]
    if not isinstance(answer, dict):
        return None
    if isinstance(answer.get("text"), str) and answer.keys() & {"index", "finish_reason"}:
        return [{"role": "assistant", "content": answer["text"]}]
    keys = ("body", "choices", "message", "output")
    return next((_turns_of(answer[key]) for key in keys if answer.get(key)), None)


def _chat(record: Record, messages: list[Message]) -> Record:
    """Complete a record from its messages, and the keys that may stand beside them."""
    fields = record.fields
    if system := _system(fields):
        if messages[0].role != "system":
            messages = [says("system", system), *messages]
        elif messages[0].text != system:
            raise BadRecord(f"{fields.where} has two different system prompts. Keep one.")
    for key, tag in _MEDIA_KEYS.items():
        # Of a column that is not decoded, only a tag in the text shows that this row has any.
        media = fields.get(key)
        if media and (media is not UNDECODED or any(tag in message.text for message in messages)):
            record.remarks.append(MEDIA)
            for part in (part for message in messages for part in message.parts):
                part[part["type"]] = part[part["type"]].replace(tag, "")
    link_calls(messages)
    record.messages, record.variables = messages, _variables(fields)
    grouped = Fields(fields.where, {"tools": record.variables.pop("tools", None)})
    older = str(fields.peek("functions")).startswith("[")  # in other data it may mean anything
    listed = (fields.items(key) for key in (_TOOLS if older else _TOOLS[:1]))
    record.tools = read_tools(
        fields.where, grouped.items("tools") or next(filter(None, listed), [])
    )
    return record


def _system(fields: Fields) -> str:
    # "instructions" is the Responses API's name. In other data it may mean anything.
    is_request = "input" in fields.read and "instruction" not in fields.read
    keys = _SYSTEM if is_request and isinstance(fields.peek("instructions"), str) else _SYSTEM[:2]
    return next(filter(None, map(fields.text, keys)), "")


def _variables(fields: Fields) -> dict[str, Any]:
    """The variables for the chat template, from wherever the record has them."""
    names = [name for name in _VARIABLES if fields.peek(name) not in (None, "")]
    documents = fields.peek("documents")
    if not (isinstance(documents, list) and all(isinstance(one, dict) for one in documents)):
        names = [name for name in names if name != "documents"]
    own = {name: fields.get(name) for name in names}
    if isinstance(reasoning := fields.peek("reasoning"), dict) and reasoning.get("effort"):
        own.setdefault("reasoning_effort", reasoning["effort"])
    if isinstance(own.get("enable_thinking"), str):  # as a table's cell holds it
        own["enable_thinking"] = own["enable_thinking"].lower() not in ("false", "0")
    found = dict(own)
    for holder in (fields, Fields(fields.where, fields.mapping("extra_body"))):
        for group in _VARIABLE_GROUPS:
            for name, value in holder.mapping(group).items():
                if value is not None and found.setdefault(name, value) != value:
                    raise BadRecord(f"{fields.where} gives {name!r} two values. Keep one.")
    if "reasoning_effort" in own:  # vLLM's server does the same for a request
        found.setdefault("enable_thinking", own["reasoning_effort"] != "none")
    return found
