"""Renders a chat as vLLM's server does, and checks that nothing of it went missing."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ray_smooth.corpus import mistral
from ray_smooth.corpus.clock import Clock
from ray_smooth.corpus.fields import BadRecord, checked
from ray_smooth.corpus.messages import Message, says, served_tool
from ray_smooth.corpus.records import Record

LEAVES_OUT = "The model's chat template leaves out"  # how such a remark starts

_MARK = "zq{}qz"  # a word that no template and no user writes
_MARKS = re.compile(_MARK.format(r"(\d+)"))
_OPTIONS = ("documents", "add_generation_prompt", "continue_final_message")  # that a record may set


@dataclass(frozen=True)
class _Habits:
    """What a template expects."""

    parts: bool = False  # content as a list of parts
    calls: bool = True  # it writes tool calls out
    bare_tools: bool = False  # tools without the API's {"type": "function", "function": ...}


class Chats:
    """Renders chats with one tokenizer. `reasoning_keys` are the names that templates get it by."""

    def __init__(self, tokenizer: Any, reasoning_keys: Sequence[str], clock: Clock) -> None:
        self._tokenizer, self._reasoning_keys, self._clock = tokenizer, reasoning_keys, clock
        self._habits = cache(self._find_habits)
        self._reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys()

    @property
    def possible(self) -> bool:
        return mistral.is_mistral(self._tokenizer) or bool(self._tokenizer.chat_template)

    def render(self, record: Record) -> str | list[int]:
        """The chat's text, or its ids from Mistral's tokenizer. Adds to the record's remarks."""
        assert record.messages
        if reserved := (record.variables.keys() & self._reserved) - {*_OPTIONS, "reasoning_effort"}:
            raise BadRecord(f"{record.where} may not set {min(reserved)!r} for the chat template.")
        messages = self._adapted(record.messages, bool(record.tools))
        try:
            rendered = self._apply(messages, record.tools, record.variables)
        except Exception as error:  # a template may raise anything
            raise BadRecord(
                f"The model's chat template refuses {record.where}: {str(error).rstrip('.')}.",
                "refused by the chat template",
            ) from None
        record.remarks += self._left_out(record, messages, self._as_text(rendered))
        return checked(record.where, rendered) if isinstance(rendered, str) else rendered

    def trial(self, messages: list[Message]) -> str:
        """The text of a small chat without tools, or none if the template refuses it."""
        try:
            return self._as_text(self._apply(messages, [], {}))
        except Exception:  # a template may raise anything
            return ""

    def _template(self, has_tools: bool) -> str:
        if mistral.is_mistral(self._tokenizer):
            return mistral.variables(self._tokenizer)
        return self._tokenizer.get_chat_template(tools=[] if has_tools else None)

    def _adapted(self, messages: list[Message], has_tools: bool) -> list[Message]:
        """The messages in the roles and forms that the template knows."""
        if not re.search("[\"']developer[\"']", self._template(has_tools)):
            messages = _without_developer(messages)
        if any(m.written_calls for m in messages) and not self._habits(has_tools).calls:
            messages = [_with_calls_as_text(m) if m.written_calls else m for m in messages]
        return messages

    def _apply(
        self, messages: list[Message], tools: list[dict[str, Any]], variables: Mapping[str, Any]
    ) -> str | list[int]:
        if mistral.is_mistral(self._tokenizer):
            return mistral.chat_ids(self._tokenizer, messages, tools, variables)
        return self._apply_template(messages, tools, variables, self._habits(bool(tools)))

    def _apply_template(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        variables: Mapping[str, Any],
        habits: _Habits,
    ) -> str:
        options = {"add_generation_prompt": messages[-1].role != "assistant", **variables}
        options["strftime_now"] = self._clock.strftime
        return self._tokenizer.apply_chat_template(
            [self._for_template(message, habits.parts) for message in messages],
            tools=(tools if habits.bare_tools else list(map(served_tool, tools))) or None,
            tokenize=False,
            **options,
        )

    def _for_template(self, message: Message, parts: bool) -> dict[str, Any]:
        found: dict[str, Any] = {"role": message.role, "content": message.text}
        if parts and message.role != "tool":
            found["content"] = [
                {"type": "image"} if "image" in part else {"type": "text", "text": text}
                for part, text in zip(message.parts, message.texts, strict=True)
            ]
        if message.calls:
            found["tool_calls"] = message.calls
        if message.reasoning is not None:
            found |= dict.fromkeys(self._reasoning_keys, message.reasoning)
        return found | message.others

    def _as_text(self, rendered: str | list[int]) -> str:
        return rendered if isinstance(rendered, str) else self._tokenizer.decode(rendered)

    def _find_habits(self, has_tools: bool) -> _Habits:
        """Try the template on small chats. A model may have another template for tools."""
        if mistral.is_mistral(self._tokenizer):
            return _Habits()
        first, second, name = map(_MARK.format, range(3))
        empty = {"type": "object", "properties": {}}
        tools = [{"name": name, "description": "A tool.", "parameters": empty}] if has_tools else []
        chat = [says("user", first), says("assistant", second)]

        def trial(messages: list[Message], habits: _Habits) -> str:
            try:
                return self._apply_template(messages, tools, {}, habits)
            except Exception:  # a template may raise anything
                return ""

        def shows(text: str, *marks: str) -> bool:
            """Whether the marks are there as words, and not inside a printed list of parts."""
            return all(
                mark in text and not re.search(f"text[\"']: .{mark}", text) for mark in marks
            )

        def works(habits: _Habits) -> bool:
            return shows(trial(chat, habits), first, second)

        habits = _Habits(parts=works(_Habits(parts=True)))
        if has_tools and name not in trial(chat, habits):
            bare = replace(habits, bare_tools=True)
            habits = bare if name in trial(chat, bare) else habits
        function = {"name": second, "arguments": {}}
        call = {"id": "call00001", "type": "function", "function": function}
        calling = [chat[0], Message("assistant", calls=[call])]
        return replace(habits, calls=second in trial(calling, habits))

    def _left_out(self, record: Record, messages: list[Message], text: str) -> Iterator[str]:
        """Render the chat again with a mark in each piece, and name the pieces that are gone."""
        pieces: list[tuple[str, str]] = []

        def mark(kind: str, piece: str) -> str:
            pieces.append((kind, piece))
            return _MARK.format(len(pieces) - 1)

        marked = _marked(messages, record.tools, mark)
        try:
            shown = _MARKS.findall(self._as_text(self._apply(*marked, record.variables)))
            there = set(map(int, shown))
        except Exception:  # a template may accept only certain texts and names
            there = {number for number, (_, piece) in enumerate(pieces) if piece.strip() in text}
        if pieces and not there:
            raise BadRecord(
                f"The model's chat template leaves out all the text of {record.where}.",
                "refused by the chat template",
            )
        for number, (kind, _) in enumerate(pieces):
            if number not in there:
                yield f"{LEAVES_OUT} {kind}"
        template = self._template(bool(record.tools))
        # An effort sets enable_thinking too, and a template needs only one of the two.
        twins = {"reasoning_effort", "enable_thinking"} if _has_effort(record) else set()
        for name in record.variables.keys() - {"add_generation_prompt", "continue_final_message"}:
            names = twins if name in twins else {name}
            if not any(re.search(rf"\b{re.escape(one)}\b", template) for one in names):
                yield f"The model's chat template does not read {max(names)!r}"


def _has_effort(record: Record) -> bool:
    return "reasoning_effort" in record.variables


def _marked(
    messages: list[Message], tools: list[dict[str, Any]], mark: Callable[[str, str], str]
) -> tuple[list[Message], list[dict[str, Any]]]:
    """Copies with a mark after each text, and in place of each function's name."""
    messages, tools = copy.deepcopy(messages), copy.deepcopy(tools)
    for message in messages:
        for part in message.parts:
            if "image" not in part and (text := part[part["type"]]).strip():
                part[part["type"]] += mark(f"messages of the role {message.role!r}", text)
        if message.reasoning and message.reasoning.strip():
            message.reasoning += mark("reasoning", message.reasoning)
            if "thinking" in message.others:
                message.others["thinking"] = message.reasoning
        for key, value in message.others.items():
            if key != "thinking" and isinstance(value, str) and len(value.split()) > 2:
                message.others[key] += mark(f"the {key!r} of messages", value)
        for call in message.calls:
            call["function"]["name"] = mark("tool calls", call["function"]["name"])
    for tool in tools:
        function = tool.get("function", tool)
        if isinstance(function, dict) and "name" in function:
            function["name"] = mark("the tools", str(function["name"]))
    return messages, tools


def _with_calls_as_text(message: Message) -> Message:
    written = [{"type": "text", "text": text} for text in message.written_calls]
    return replace(message, parts=message.parts + written, calls=[], reasoning=None)


def _without_developer(messages: list[Message]) -> list[Message]:
    """As in vLLM, a developer's messages join the system prompt."""
    if all(message.role != "developer" for message in messages):
        return messages
    prompts = [message for message in messages if message.role in ("system", "developer")]
    rest = [message for message in messages if message.role not in ("system", "developer")]
    if prompts == messages[:1]:
        return [replace(prompts[0], role="system"), *rest]
    return [says("system", "\n\n".join(filter(None, (prompt.text for prompt in prompts)))), *rest]
