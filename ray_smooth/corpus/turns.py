"""Finds the tokens that a server would generate in a chat: those of the assistant's turns.

It learns from the template what stands around a turn, so it needs nothing but the token ids.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ray_smooth.corpus.chat import Chats
from ray_smooth.corpus.clock import Clock
from ray_smooth.corpus.messages import Message, says
from ray_smooth.plan.configs import reasoning_keys

_ASKED, _ANSWERED, _RESULT, _AGAIN = (f"zq{number}qz" for number in range(4))  # no template's words


def assistant_tokens(
    tokenizer: Any, config: Any, sequences: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """A mask for each sequence. A turn runs from its header's end through its stop token."""
    chats, masks = Chats(tokenizer, reasoning_keys(config), Clock()), []
    starts, ends = _frames(chats) if chats.possible else ([], [])
    if not starts:
        return [np.zeros(len(ids), bool) for ids in sequences]
    stops = np.ravel(getattr(config, "eos_token_id", None) or []).tolist()
    ends += [tokenizer.decode([stop]) for stop in stops] + [tokenizer.eos_token or ""]
    turn = re.compile(f"(?:{_any_of(starts)})(.*?)(?=({_any_of(ends)})|$)")
    for ids in sequences:
        pieces = [_unspaced(tokenizer.decode([token])) for token in ids.tolist()]
        after_T = np.cumsum([len(piece) for piece in pieces])  # where each token's text ends
        mask_T = np.zeros(len(ids), bool)
        for found in turn.finditer("".join(pieces)):
            first, stop = np.searchsorted(after_T, found.span(1), side="right")
            mask_T[first : stop + 1] = True
        masks.append(mask_T)
    return masks


def _frames(chats: Chats) -> tuple[list[str], list[str]]:
    """The texts that lead to an assistant's turn, and those that follow one."""
    asks, answers, again = says("user", _ASKED), says("assistant", _ANSWERED), says("user", _AGAIN)
    calls = [[asks, *_call("f", {}, 1)], [asks, *_call("g", {"n": 1}, 2)]]
    starts = []
    for before, mark in (([asks], _ASKED), (calls[0], _RESULT)):
        # A prompt may open a block of reasoning that an earlier turn lacks. The rest is the header.
        prompt = chats.trial(before).partition(mark)[2]
        past = chats.trial([*before, answers, again]).partition(mark)[2]
        starts.append(_common_start([prompt, past.partition(_ANSWERED)[0]]))
    between = chats.trial([asks, answers, again]).partition(_ANSWERED)[2].partition(_AGAIN)[0]
    last = chats.trial([asks, answers]).partition(_ANSWERED)[2]
    backwards = [chats.trial(chat).rpartition(_RESULT)[0][::-1] for chat in calls]
    return list(filter(_unspaced, starts)), [between, last, _common_start(backwards)[::-1]]


def _call(name: str, arguments: dict[str, int], number: int) -> list[Message]:
    """A tool call and its result."""
    identifier, result = f"call{number:05}", says("tool", _RESULT)
    call = {
        "id": identifier,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
    result.others = {"tool_call_id": identifier, "name": name}
    return [Message("assistant", calls=[call]), result]


def _common_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 - these are no paths


def _any_of(texts: Sequence[str]) -> str:
    return "|".join(re.escape(text) for text in map(_unspaced, texts) if text) or "$"


def _unspaced(text: str) -> str:
    """A token that is decoded alone may lose its space, so no whitespace is compared."""
    return "".join(text.split())
