"""Turns text and records into token ids, with each special token once and no padding."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ray_smooth.corpus import mistral
from ray_smooth.corpus.chat import Chats
from ray_smooth.corpus.clock import Clock
from ray_smooth.corpus.fields import BadRecord
from ray_smooth.corpus.padding import unpadded
from ray_smooth.corpus.records import Record
from ray_smooth.errors import SmoothError
from ray_smooth.plan.configs import reasoning_keys
from ray_smooth.utils.notes import note

_CHARACTERS_PER_TOKEN = 64  # no more of a long text is held or tokenized
_SHORTEST_TOKEN = 4  # in characters, on average: for sizing ids like text


@dataclass(frozen=True)
class Example:
    """One sequence, and an encoder-decoder's target."""

    source: np.ndarray
    target: np.ndarray | None = None
    cut: bool = False  # whether it lacks some of its record's tokens
    prefix: int = 0  # how many of its first tokens are what is left of a shared prefix
    window: bool = False  # whether it comes from plain text
    where: str = ""  # its file and line, if they are known


@dataclass(frozen=True)
class Draft:
    """As much of a record as a sample can use, as text or as ids."""

    where: str
    source: str | np.ndarray
    whole: bool  # whether `source` reaches the record's end
    target: str | None = None
    framed: bool = True  # whether the tokenizer's special tokens go around it
    fixed: bool = False  # ids that the user gave, which are only ever cut at their end
    remarks: tuple[str, ...] = ()


class Encoder:
    """Turns records into token ids. It loads the tokenizer at the first text: ids need none."""

    def __init__(
        self, tokenizer: Callable[[], Any], config: Any, length: int, clock: Clock
    ) -> None:
        self._tokenizer, self._config, self.length, self._clock = tokenizer, config, length, clock

    @cached_property
    def _frames(self) -> dict[bool, tuple[list[int], list[int]]]:
        """The special tokens before and after a source, and a target."""
        tokenizer = self._tokenizer()
        source = self._frame(tokenizer("a").input_ids)
        if mistral.is_mistral(tokenizer):  # its mode for whole chats would add an end token
            source = [tokenizer.bos_token_id], []
        if sum(map(len, source)) >= self.length:
            raise SmoothError(
                f"A length of {self.length} leaves no room beside the special tokens."
            )
        # A translation model marks the target with its own language, once it is told which.
        knows = getattr(tokenizer, "tgt_lang", True)
        if not knows:
            note("Targets get the source's language tag: the tokenizer has no tgt_lang.")
        own = knows and hasattr(tokenizer, "tgt_lang")
        return {
            False: source,
            True: self._frame(tokenizer(text_target="a").input_ids) if own else source,
        }

    @cached_property
    def _chats(self) -> Chats:
        return Chats(self._tokenizer(), reasoning_keys(self._config), self._clock)

    @cached_property
    def _padding(self) -> tuple[set[int], set[int]]:
        """The ids that pad a text, and those that start or end one."""
        owners = [self._config]
        with suppress(SmoothError):  # the model may have come with token ids alone
            owners.append(self._tokenizer())

        def ids(*names: str) -> set[int]:
            found = (getattr(owner, name, None) for owner in owners for name in names)
            return {int(one) for some in found if some is not None for one in np.ravel(some)}

        return ids("pad_token_id"), ids("bos_token_id", "eos_token_id")

    @property
    def room(self) -> int:
        return self.length - sum(map(len, self._frames[False]))

    def each(self, texts: list[str]) -> list[list[int]]:
        """Tokenize the texts without special tokens, on all the cores."""
        if mistral.is_mistral(tokenizer := self._tokenizer()):
            return [mistral.text_ids(tokenizer, text) for text in texts]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return tokenizer(texts, **options).input_ids

    def window(self, ids: list[int], where: str) -> Example:
        return Example(np.array(self._wrap(ids), np.int32), window=True, where=where)

    def draft(self, record: Record, reach: int) -> Draft:
        """Render a record, and keep its start: `reach` times as much as a sequence can take."""
        characters = self.length * _CHARACTERS_PER_TOKEN * reach
        draft = self._rendered(record)
        size = characters if isinstance(draft.source, str) else characters // _SHORTEST_TOKEN
        size = self.length if draft.fixed else size
        unread = (f"The text under {key!r} is not read" for key in record.unread_text())
        return replace(
            draft,
            source=draft.source[:size]
            if isinstance(draft.source, str)
            else draft.source[:size].copy(),
            whole=len(draft.source) <= size,
            target=draft.target and draft.target[:characters],
            remarks=tuple(dict.fromkeys([*record.remarks, *unread])),
        )

    def uncut(self, draft: Draft) -> np.ndarray:
        """All the ids of a draft's source."""
        if not isinstance(draft.source, str):
            return draft.source
        ids = self.each([draft.source])[0]
        return np.array(self._wrap(ids) if draft.framed else ids, np.int32)

    def example(self, draft: Draft, ids: np.ndarray) -> Example:
        """The sequence of a draft with these ids, cut to length."""
        target = None
        if draft.target:
            framed = np.array(self._wrap(self.each([draft.target])[0], target=True), np.int32)
            target = self._cut(framed, self._frames[True][1])
        end = self._frames[False][1] if draft.framed else []
        cut = len(ids) > self.length or not draft.whole
        return Example(self._cut(ids, end), target, cut, where=draft.where)

    def _cut(self, ids: np.ndarray, end: list[int]) -> np.ndarray:
        if len(ids) <= self.length:
            return ids
        return np.array([*ids[: self.length - len(end)], *end], np.int32)

    def _wrap(self, ids: list[int], target: bool = False) -> list[int]:
        before, after = self._frames[target]
        if ids[: len(before)] == before:
            ids = ids[len(before) :]
        if after and ids[-len(after) :] == after:
            ids = ids[: -len(after)]
        bos, ids = self._tokenizer().bos_token_id, before + ids
        repeats = next((index for index, token in enumerate(ids) if token != bos), len(ids))
        return ids[max(repeats - 1, 0) :] + after

    def _rendered(self, record: Record) -> Draft:
        where, vocabulary = record.where, self._config.vocab_size
        if record.ids is not None:
            if not 0 <= min(record.ids) <= max(record.ids) < vocabulary:
                raise BadRecord(
                    f"{where} has ids from {min(record.ids)} to {max(record.ids)}, but the "
                    f"model has {vocabulary} tokens.",
                    "with ids that the model lacks",
                )
            ids = unpadded(record.ids, *self._padding) if record.may_be_padded else record.ids
            if not ids:
                raise BadRecord(f"{where} holds only padding.", "only padding")
            return Draft(where, np.array(ids, np.int32), True, framed=False, fixed=True)
        if record.parts and self._config.is_encoder_decoder:
            if len(record.messages or ()) > 2:
                record.remarks.append("An encoder-decoder reads no system prompt and no history")
            return Draft(where, record.parts[0], True, target=record.parts[1])
        if record.parts and not record.messages:
            raise BadRecord(f'{where} has "source" and "target", but this model needs "text".')
        if not record.messages:
            return Draft(where, record.text or "", True)
        if self._chats.possible:  # vLLM adds no special token to what the template writes
            chat = self._chats.render(record)
            source = chat if isinstance(chat, str) else np.array(chat, np.int32)
            return Draft(where, source, True, framed=False)
        if not record.parts:
            raise BadRecord(
                f"{where} holds a chat, and the model has no chat template. "
                'Write the chats out as "text", as the model will see them.',
                "chats for a model without a template",
            )
        note("The model has no chat template, so prompts and answers are joined by a line break.")
        if record.tools:
            record.remarks.append("The model has no chat template, so tools are left out")
        return Draft(where, "\n".join(message.text for message in record.messages), True)

    def _frame(self, wrapped: list[int]) -> tuple[list[int], list[int]]:
        inner = self.each(["a"])[0]
        start = next((i for i in range(len(wrapped)) if wrapped[i : i + len(inner)] == inner), 0)
        return wrapped[:start], wrapped[start + len(inner) :]
