"""Reads what may stand beside a chat's messages: an answer, a system prompt, tools, variables."""

import math
from decimal import Decimal
from typing import Any

from ray_smooth.corpus.fields import BadRecord, Fields
from ray_smooth.corpus.messages import Message, is_chat, read_messages, read_tools, says

ANSWERS = ("completion", "response", "output")
_SOLUTIONS = ("answer", "solution")  # a number there is an answer, and elsewhere may be a label
OTHER_ANSWERS = ("chosen", "preferred_output", "choices", *_SOLUTIONS)  # where ANSWERS are absent
_SYSTEM = ("system", "system_prompt", "instructions")
_TOOLS = ("tools", "functions")
_VARIABLES = ("reasoning_effort", "enable_thinking", "is_ai_search", "documents")  # of a template
_VARIABLE_GROUPS = ("chat_template_kwargs", "apply_chat_template_kwargs")

KEYS = (
    *(*ANSWERS, *OTHER_ANSWERS, *_SYSTEM, *_TOOLS),
    *(*_VARIABLES, *_VARIABLE_GROUPS, "extra_body", "reasoning"),
)


def answered(
    fields: Fields,
    remarks: list[str],
    asked: list[Message],
    usual: tuple[str, ...],
    others: tuple[str, ...],
) -> list[Message]:
    """The messages, with the answer that stands beside them.

    One of the `usual` keys must hold an answer. One of the `others` counts only if it does.
    """
    given = [key for key in usual if key not in fields.read and _is_given(fields.peek(key))]
    if len(given) > 1:
        raise BadRecord(f'{fields.where} has both "{given[0]}" and "{given[1]}". Keep one.')
    for key in (key for key in others if key not in fields.read):
        value = fields.peek(key)
        is_text = isinstance(value, str) or (_is_number(value) and key in _SOLUTIONS)
        if (is_text and value != "" and key != "choices") or turns_of(value):
            given.append(key)
    if not given:
        return asked
    if _is_number(value := fields.get(given[0])):
        return [*asked, says("assistant", str(value))]
    if not (turns := turns_of(value)):
        return [*asked, says("assistant", fields.text(given[0]))]
    answer = read_messages(fields.where, turns, remarks)
    # A preference data set may give the whole chat as its answer.
    is_whole = given[0] == "chosen" and any(message.role == "user" for message in answer[:2])
    return answer if is_whole else asked + answer


def _is_number(value: Any) -> bool:
    return isinstance(value, int | Decimal) or (isinstance(value, float) and not math.isnan(value))


def _is_given(value: Any) -> bool:
    return _is_number(value) or bool(value)


def turns_of(answer: Any) -> list[Any] | None:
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
    return next((turns_of(answer[key]) for key in keys if answer.get(key)), None)


def with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    if not (system := _system(fields)):
        return messages
    if messages[0].role != "system":
        return [says("system", system), *messages]
    if messages[0].text != system:
        raise BadRecord(f"{fields.where} has two different system prompts. Keep one.")
    return messages


def tools_and_variables(fields: Fields) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    variables = _variables(fields)
    grouped = Fields(fields.where, {"tools": variables.pop("tools", None)})
    older = str(fields.peek("functions")).startswith("[")  # in other data it may mean anything
    listed = (fields.items(key) for key in (_TOOLS if older else _TOOLS[:1]))
    tools = grouped.items("tools") or next(filter(None, listed), [])
    return read_tools(fields.where, tools), variables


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
