"""Brings the messages and tools of the API and of trainers to one form, OpenAI's."""

import json
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ray_smooth.corpus.fields import BadRecord, Fields, checked, plain_key, without_nulls
from ray_smooth.corpus.pictures import source_of

PICTURES = "pictures"
PICTURE = {"type": "image", "image": ""}  # a part, whose text will be the model's placeholder

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALL_ROLES = ("tool_call", "function_call")  # of ms-swift and LLaMA-Factory: the text is JSON
_RESPONSES_ITEM = re.compile(r"reasoning|\w+_call(_output)?")  # the type of one that has no role
_RESPONSES_ITEMS = ("function_call", "function_call_output", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_REASONING = ("reasoning", "reasoning_content", "thinking")
_CONTENT = ("content", "value", "refusal")
_SCHEMAS = ("input_schema", "inputSchema", "parametersJsonSchema")  # Anthropic's, MCP's, Google's
_MEDIA = {"image": PICTURES, "audio": "audio", "video": "video", "file": "files", "media": "files"}
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


@dataclass
class Message:
    role: str
    parts: list[dict[str, str]] = field(default_factory=list)  # text, thinking or a PICTURE
    reasoning: str | None = None
    calls: list[dict[str, Any]] = field(default_factory=list)
    written_calls: list[str] = field(default_factory=list)  # if the data has them as text
    others: dict[str, Any] = field(default_factory=dict)  # such as name and tool_call_id
    pictures: list[Any] = field(default_factory=list)  # each PICTURE's source, if it names one
    media: list[str] = field(default_factory=list)  # the kinds of its parts that are not read

    @property
    def texts(self) -> list[str]:
        return [part[part["type"]] for part in self.parts]

    @property
    def text(self) -> str:
        """Its parts, joined as vLLM joins them."""
        return "\n".join(filter(None, self.texts))


def says(role: str, text: str) -> Message:
    return Message(role, [{"type": "text", "text": text}])


def is_chat(value: Any) -> bool:
    def is_turn(item: Any) -> bool:
        return isinstance(item, dict) and (
            any(plain_key(str(key)) in ("role", "from") for key in item)
            or bool(_RESPONSES_ITEM.fullmatch(str(item.get("type"))))
        )

    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def read_messages(where: str, items: Sequence[Any], remarks: list[str]) -> list[Message]:
    """The messages of a list of turns. What is left out of them is added to `remarks`."""
    found: list[Message] = []
    for item in items:
        for message, is_fragment in _read_turn(Fields(where, item), remarks):
            last = found[-1] if found and found[-1].role == message.role == "assistant" else None
            # Some formats spread one turn over several items: reasoning, text, and each call.
            if last and (is_fragment or not (last.parts or last.calls)):
                last.parts += message.parts
                last.pictures += message.pictures
                last.media += message.media
                last.calls += message.calls
                last.written_calls += message.written_calls
                last.reasoning = last.reasoning or message.reasoning
            else:
                found.append(message)
    return found


def link_calls(messages: Sequence[Message]) -> None:
    """Give each call an id if it has none, and each result the id of the next open call."""
    waiting: list[str] = []
    number = 0
    for message in messages:
        if message.role == "assistant":
            for call in message.calls:
                number += 1
                call.setdefault("id", f"call{number:05}")  # Mistral demands 9 letters or digits
            waiting = [call["id"] for call in message.calls]
        elif message.role == "tool" and waiting:
            answered = message.others.setdefault("tool_call_id", waiting[0])
            waiting = [one for one in waiting if one != answered]


def read_tools(where: str, items: Sequence[Any]) -> list[dict[str, Any]]:
    """The tools as they are written. An item may be an object, or one in JSON."""
    tools = [Fields(where, {"tools": item}).mapping("tools") for item in items]
    return list(map(_with_parameters, without_nulls(where, tools, kept=("default", "const"))))


def _with_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool with its schema under OpenAI's name."""
    if isinstance(function := tool.get("function"), dict):
        return tool | {"function": _with_parameters(function)}
    return {"parameters" if key in _SCHEMAS else key: value for key, value in tool.items()}


def served_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool as vLLM's server hands it to the template. One that is no function stays as it is."""
    function = tool.get("function", tool)
    if not isinstance(function, dict) or "name" not in function:
        return tool
    served = {key: function.get(key) for key in ("name", "description", "parameters")}
    served |= {key: function[key] for key in ("strict", "defer_loading") if key in function}
    return {"type": "function", "function": served}


def _read_turn(turn: Fields, remarks: list[str]) -> Iterator[tuple[Message, bool]]:
    """The messages of one item, each with whether it continues an assistant's message."""
    role = (turn.text("role") or turn.text("from")).strip().lower()
    if not role and turn.peek("type") in _RESPONSES_ITEMS:
        yield _responses_item(turn, remarks), turn.peek("type") == "function_call"
    elif not role and _RESPONSES_ITEM.fullmatch(str(turn.peek("type"))):
        remarks.append(f"Items of the type {turn.text('type')!r} are left out")
    elif not role and "human" in turn.keys:  # ms-swift's pairs
        yield says("user", turn.text("human")), False
        if answer := turn.text("assistant"):
            yield says("assistant", answer), False
    elif not role or not turn.keys.keys() & {*_CONTENT, *_REASONING, "tool_calls", "function_call"}:
        raise BadRecord(
            f'{turn.where} has a message with the keys {list(turn.content)}. It needs "role" and '
            '"content", or "from" and "value".'
        )
    elif role in _CALL_ROLES:
        message = _written_call(turn, remarks)
        yield message, bool(message.calls)
    else:
        yield from ((one, False) for one in _messages(turn, _ROLES.get(role, role), remarks))


def _messages(turn: Fields, role: str, remarks: list[str]) -> Iterator[Message]:
    """A turn's message, after the tools' results that Anthropic's API puts among its parts."""
    results = _parts_of_type(turn, "tool_result")
    for result in (Fields(turn.where, part) for part in results):
        others = {"tool_call_id": result.text("tool_use_id")} if result.peek("tool_use_id") else {}
        yield replace(_content("tool", result, "content", remarks), others=others)
    message = _message(turn, role, remarks)
    if message.parts or message.calls or message.media or not results:
        yield message


def _parts_of_type(turn: Fields, kind: str) -> list[dict[str, Any]]:
    content = turn.peek("content")
    parts = content if isinstance(content, list) else []
    return [part for part in parts if isinstance(part, dict) and part.get("type") == kind]


def _message(turn: Fields, role: str, remarks: list[str]) -> Message:
    given = [key for key in _CONTENT if turn.get(key) is not None]
    key = next((key for key in given if turn.get(key)), given[0] if given else "content")
    message = _content(role, turn, key, remarks)
    thoughts = [turn.text(key) for key in _REASONING if isinstance(turn.peek(key), str)]
    message.reasoning = next(filter(None, thoughts), thoughts[0] if thoughts else None)
    calls = turn.items("tool_calls") or list(filter(None, [turn.mapping("function_call")]))
    calls = [*calls, *_parts_of_type(turn, "tool_use")]
    message.calls = [_call(turn.where, call, remarks) for call in calls]
    others = {plain_key(key): value for key, value in turn.unread()}
    if isinstance(turn.peek("thinking"), str):  # gpt-oss's template reads it under this name
        others["thinking"] = turn.text("thinking")
    message.others = without_nulls(turn.where, others)
    return message


def _content(role: str, turn: Fields, key: str, remarks: list[str]) -> Message:
    """A message of the parts under this key. Any other value of a tool's is written as JSON."""
    content, where = turn.get(key), turn.where
    items = content if isinstance(content, list) else [] if content is None else [content]
    if role == "tool" and not all(isinstance(item, str) or _is_part(item) for item in items):
        items = [json.dumps(content, ensure_ascii=False, default=str)]
    message = Message(role)
    parts = message.parts
    for item in items:
        if isinstance(item, str):
            parts.append({"type": "text", "text": checked(where, item)})
            continue
        if not isinstance(item, dict) or (item is content and not _is_part(item)):
            raise BadRecord(f'{where}: "{key}" must be a string, not {reprlib.repr(content)}.')
        part = Fields(where, item)
        kind = part.text("type") or ("text" if part.peek("text") is not None else "media")
        if kind == "thinking":
            parts.append({"type": kind, kind: part.text("thinking") or part.text("text")})
        elif kind in _TEXT_PARTS:
            names = [name for name in ("text", *_CONTENT) if part.peek(name) is not None]
            if not names:
                raise BadRecord(f'{where} has a part of the type {kind} without "text".')
            parts.append({"type": "text", "text": part.text(names[0])})
        elif kind not in ("tool_use", "tool_result"):  # `_messages` reads those
            words = kind if part.peek("type") else f"{list(part.keys)} media"
            media = next((name for word, name in _MEDIA.items() if word in words), None)
            if media == PICTURES:
                parts.append(dict(PICTURE))
                message.pictures.append(source_of(item))
            elif media:
                message.media.append(media)
            else:
                remarks.append(f"Parts of the type {kind!r} are left out")
    return message


def _is_part(item: Any) -> bool:
    kind = item.get("type") if isinstance(item, dict) else None
    return isinstance(kind, str) and (
        kind in _TEXT_PARTS or bool(re.search("image|audio|^tool_result$", kind))
    )


def _call(where: str, given: Any, remarks: list[str]) -> dict[str, Any]:
    """A tool call whose arguments are an object, as templates expect them."""
    call = Fields(where, Fields(where, {"tool_calls": given}).mapping("tool_calls"))
    if custom := call.mapping("custom"):  # a tool that takes free text
        function = Fields(where, custom | {"arguments": {"input": custom.get("input")}})
    else:
        function = Fields(where, call.mapping("function")) if call.peek("function") else call
    if not (name := function.text("name")):
        raise BadRecord(f'{where} has a tool call without a "name".')
    arguments = function.get("arguments") or function.get("parameters") or call.get("input") or {}
    if isinstance(arguments, str):
        arguments = _json(arguments)
    if not isinstance(arguments, dict):
        remarks.append("Tool arguments that are no JSON object are left out, as vLLM does")
        arguments = {}
    found = {"type": "function", "function": {"name": name, "arguments": arguments}}
    identifier = call.get("call_id") or call.get("id")
    return {"id": str(identifier), **found} if identifier else found


def _written_call(turn: Fields, remarks: list[str]) -> Message:
    """A turn that holds one call, or a list of them, in JSON. Other text stays the assistant's."""
    message = _message(turn, "assistant", remarks)
    thought = _THOUGHT.match(message.text)
    value = _json(message.text[thought.end() :] if thought else message.text)
    calls = value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(c, dict) and c.keys() & {"name", "function"} for c in calls):
        return message
    return Message(
        "assistant",
        reasoning=thought[1].strip() if thought else message.reasoning,
        calls=[_call(turn.where, call, remarks) for call in calls],
        written_calls=[message.text],
    )


def _responses_item(item: Fields, remarks: list[str]) -> Message:
    """An item of OpenAI's Responses API that has no role."""
    kind = item.text("type")
    if kind == "function_call":
        return Message("assistant", calls=[_call(item.where, item.content, remarks)])
    if kind == "reasoning":
        key = "content" if item.peek("content") else "summary"
        thought = _content("assistant", item, key, remarks)
        return Message("assistant", reasoning=thought.text or None)
    others = {"tool_call_id": item.text("call_id")} if item.peek("call_id") else {}
    return replace(_content("tool", item, "output", remarks), others=others)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
