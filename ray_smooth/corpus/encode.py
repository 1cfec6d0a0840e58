"""Turns text and records into token ids, with each special token once and no padding."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ray_smooth.corpus import media, mistral
from ray_smooth.corpus.chat import Chats
from ray_smooth.corpus.clock import Clock
from ray_smooth.corpus.fields import BadRecord
from ray_smooth.corpus.messages import PICTURE, says
from ray_smooth.corpus.padding import unpadded
from ray_smooth.corpus.pictures import Pictures, processed, read_picture
from ray_smooth.corpus.records import Record
from ray_smooth.errors import SmoothError
from ray_smooth.plan.configs import most_tokens, reasoning_keys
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
    pictures: Pictures | None = None
    left_out: tuple[str, ...] = ()  # the kinds of media that its record has, and it lacks
    limit: int = 0  # if the model is yet to write on, the length at which it must stop

    @property
    def head(self) -> int:
        """Its tokens through the last picture. They are never cut, and count for no length."""
        return self.pictures.length if self.pictures else 0

    @property
    def unexpanded(self) -> np.ndarray:
        """The source, with one token for each picture."""
        return self.pictures.unexpanded(self.source) if self.pictures else self.source

    @property
    def room(self) -> int:
        """How many tokens the model may add to it."""
        return max(self.head + self.limit - len(self.source), 0) if self.limit else 0


@dataclass(frozen=True)
class Sight:
    """How a model takes pictures."""

    processor: Callable[[], Any]
    token: int  # that stands for a piece of a picture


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
    files: tuple[bytes, ...] = ()  # of its pictures, until `shown` has made them `pictures`
    pictures: Pictures | None = None
    left_out: tuple[str, ...] = ()
    is_prompt: bool = False  # whether the model is to write on


class Encoder:
    """Turns records into token ids. It loads the tokenizer at the first text: ids need none.

    With `asks`, a chat loses its last answer, so that the model can give its own.
    """

    def __init__(
        self,
        tokenizer: Callable[[], Any],
        config: Any,
        length: int,
        clock: Clock,
        sight: Sight | None = None,
        asks: bool = False,
    ) -> None:
        self.sight, self._asks, self._longest = sight, asks, most_tokens(config)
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
    def has_template(self) -> bool:
        return self._chats.possible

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

    def draft(self, record: Record, reach: int = 1, folder: Path = Path()) -> Draft:
        """Render a record, and keep its start: `reach` times as much as a sequence can take.

        The paths of its pictures start from `folder`.
        """
        characters = self.length * _CHARACTERS_PER_TOKEN * reach
        is_prompt = self._asks and record.drop_answer()
        files, left_out = self._media(record, folder)
        draft = replace(self._rendered(record), files=files, left_out=left_out, is_prompt=is_prompt)
        size = characters if isinstance(draft.source, str) else characters // _SHORTEST_TOKEN
        size = self.length if draft.fixed else size
        if files:
            size += str(draft.source).rfind(self._placeholder) + len(self._placeholder)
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

    def shown(self, draft: Draft) -> Draft:
        """A draft with pictures as ids, in which the processor has made room for them."""
        if not (draft.files and self.sight):
            return draft
        processor, placeholder, ids = self.sight.processor(), self._placeholder, self.uncut(draft)
        (places,) = np.nonzero(ids == self._tokenizer().convert_tokens_to_ids(placeholder))
        try:
            if len(places) != len(draft.files):
                raise ValueError(f"the chat has {placeholder} {len(places)} times")
            text = str(draft.source).rpartition(placeholder)[0] + placeholder
            head = processed(processor, text, draft.files)["input_ids"][0].numpy()
            if len(head) >= self._longest:
                raise ValueError(f"they take {len(head):,} tokens, and it has {self._longest:,}")
        except Exception as error:  # each processor fails in its own way
            raise BadRecord(
                f"The model cannot take the {len(draft.files)} pictures of {draft.where}: "
                f"{str(error).rstrip('.')}.",
                "with pictures that the model cannot take",
            ) from None
        prompt, tail = np.split(ids, [places[-1] + 1])
        pictures = Pictures(draft.files, text, prompt, len(head), self.sight.token)
        source = np.concatenate([head.astype(np.int32), tail])
        return replace(draft, source=source, fixed=True, files=(), pictures=pictures)

    @property
    def _placeholder(self) -> str:
        assert self.sight
        return str(self.sight.processor().image_token)

    def _media(self, record: Record, folder: Path) -> tuple[tuple[bytes, ...], tuple[str, ...]]:
        """The files of a record's pictures, and the kinds of media that it loses."""
        sees = bool(self.sight) and record.ids is None and self.has_template
        if sees and record.text and not record.messages and media.has_pictures(record.fields):
            caption = record.text.replace("<image>", "").strip()
            record.messages = [says("user", ""), says("assistant", caption)]
        messages = record.messages or []
        if left_out := media.leave_out(record.fields, messages, keeps_pictures=sees):
            record.remarks.append(f"Parts that are not text are left out ({', '.join(left_out)})")
        if sees and messages:
            media.place_pictures(record.fields, messages)
        for part in (part for message in messages for part in message.parts if part == PICTURE):
            part["image"] = self._placeholder
        sources = (source for message in messages for source in message.pictures)
        return tuple(read_picture(record.where, one, folder) for one in sources), tuple(left_out)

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
            target = _cut(framed, self.length, self._frames[True][1])
        end = self._frames[False][1] if draft.framed else []
        if draft.is_prompt and end:  # the text goes on
            ids, end = ids[: -len(end)], []
        head = draft.pictures.length if draft.pictures else 0
        length = min(self.length, self._longest - head)
        return Example(
            _cut(ids, head + length, end),
            target,
            cut=len(ids) > head + length or not draft.whole,
            where=draft.where,
            pictures=draft.pictures,
            left_out=draft.left_out,
            limit=length if draft.is_prompt else 0,
        )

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


def _cut(ids: np.ndarray, length: int, end: list[int]) -> np.ndarray:
    if len(ids) <= length:
        return ids
    return np.array([*ids[: length - len(end)], *end], np.int32)
