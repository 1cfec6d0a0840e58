"""Tokens from mistral-common's tokenizer, which has no template and no special tokens in text."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from ray_smooth.corpus.messages import Message, served_tool

_ID_LENGTH = 9  # of a tool call. vLLM keeps the end of a longer one
_FIRST_WITH_REASONING, _FIRST_WITH_EFFORT = 13, 15  # among the tokenizer's versions


def is_mistral(tokenizer: Any) -> bool:
    return type(tokenizer).__name__ == "MistralCommonBackend"


def variables(tokenizer: Any) -> str:
    """The template variable that this version of the tokenizer reads, if any."""
    return "reasoning_effort" if _version(tokenizer) >= _FIRST_WITH_EFFORT else ""


def _version(tokenizer: Any) -> int:
    return int(tokenizer.tokenizer.instruct_tokenizer.tokenizer.version.value.removeprefix("v"))


def chat_ids(
    tokenizer: Any,
    messages: Sequence[Message],
    tools: Sequence[dict[str, Any]],
    given: Mapping[str, Any],
) -> list[int]:
    return tokenizer.apply_chat_template(
        [_message(message, _version(tokenizer) >= _FIRST_WITH_REASONING) for message in messages],
        tools=list(map(served_tool, tools)) or None,
        reasoning_effort=given.get(variables(tokenizer)),
        return_dict=False,
    )


def text_ids(tokenizer: Any, text: str) -> list[int]:
    """The ids of a text in which [INST] and its like stand for those special tokens."""
    pattern, special = _special_tokens(tokenizer)
    ids: list[int] = []
    for piece in filter(None, pattern.split(text)):
        if piece in special:
            ids.append(special[piece])
        else:
            ids += tokenizer(piece, add_special_tokens=False, verbose=False).input_ids
    return ids


@cache
def _special_tokens(tokenizer: Any) -> tuple[re.Pattern[str], dict[str, int]]:
    ids = tokenizer.all_special_ids
    special = dict(zip(tokenizer.convert_ids_to_tokens(ids), ids, strict=True))
    return re.compile(f"({'|'.join(map(re.escape, special))})"), special


def _message(message: Message, reasons: bool) -> dict[str, Any]:
    whole = len(message.parts) > 1 or any(part["type"] != "text" for part in message.parts)
    content = message.parts if whole else message.text
    found: dict[str, Any] = {"role": message.role, "content": content}
    if message.calls:
        found["tool_calls"] = [call | {"id": call["id"][-_ID_LENGTH:]} for call in message.calls]
        found["content"] = content or None
    if message.reasoning and reasons:
        found["reasoning"] = message.reasoning
    if message.role == "tool":
        found |= {key: message.others[key] for key in ("name",) if key in message.others}
        found["tool_call_id"] = str(message.others.get("tool_call_id", ""))[-_ID_LENGTH:]
    return found
