"""Turns text and records into token ids, with each special token once and no padding."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from ray_smooth.corpus.records import Record
from ray_smooth.errors import SmoothError

Example = tuple[list[int], list[int] | None]  # a sequence, and an encoder-decoder's target

_CHARACTERS_PER_TOKEN = 64  # no more of a long text is tokenized


class Encoder:
    """Turns records into token ids. It loads the tokenizer at the first text: ids need none."""

    def __init__(
        self, tokenizer: Callable[[], Any], config: Any, length: int, notes: list[str]
    ) -> None:
        self._tokenizer, self._config, self._length, self._notes = tokenizer, config, length, notes

    @cached_property
    def _frames(self) -> dict[bool, tuple[list[int], list[int]]]:
        """The special tokens before and after a source, and a target."""
        tokenizer = self._tokenizer()
        source = self._frame(tokenizer("a").input_ids)
        if sum(map(len, source)) >= self._length:
            raise SmoothError(
                f"A length of {self._length} leaves no room beside the special tokens."
            )
        # A translation model marks the target with its own language, once it is told which.
        knows = getattr(tokenizer, "tgt_lang", True)
        if not knows:
            self._notes.append(
                "Targets get the source's language tag: the tokenizer has no tgt_lang."
            )
        own = knows and hasattr(tokenizer, "tgt_lang")
        return {
            False: source,
            True: self._frame(tokenizer(text_target="a").input_ids) if own else source,
        }

    @property
    def room(self) -> int:
        return self._length - sum(map(len, self._frames[False]))

    def plain(self, text: str) -> list[int]:
        return self.each([text])[0]

    def each(self, texts: list[str]) -> list[list[int]]:
        """Tokenize the texts without special tokens, on all the cores."""
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self._tokenizer()(texts, **options).input_ids

    def wrap(self, ids: list[int], target: bool = False) -> list[int]:
        before, after = self._frames[target]
        if ids[: len(before)] == before:
            ids = ids[len(before) :]
        if after and ids[-len(after) :] == after:
            ids = ids[: -len(after)]
        bos, ids = self._tokenizer().bos_token_id, before + ids
        repeats = next((index for index, token in enumerate(ids) if token != bos), len(ids))
        return ids[max(repeats - 1, 0) :][: self._length - len(after)] + after

    def example(self, record: Record) -> Example:
        if record.ids is not None:
            if not 0 <= min(record.ids) <= max(record.ids) < self._config.vocab_size:
                raise SmoothError(
                    f"{record.where} has ids from {min(record.ids)} to {max(record.ids)}, but the "
                    f"model has {self._config.vocab_size} tokens."
                )
            return record.ids[: self._length], None
        if record.parts and self._config.is_encoder_decoder:
            source, target = record.parts
            return self._sequence(source), self._sequence(target, target=True) if target else None
        if record.parts and not record.messages:
            raise SmoothError(
                f'{record.where} has "source" and "target", but this model needs "text".'
            )
        return self._sequence(self._chat(record) if record.messages else record.text or ""), None

    def _sequence(self, text: str, target: bool = False) -> list[int]:
        return self.wrap(self.plain(text[: self._length * _CHARACTERS_PER_TOKEN]), target)

    def _chat(self, record: Record) -> str:
        tokenizer, messages = self._tokenizer(), record.messages or []
        if not tokenizer.chat_template:
            if not record.parts:
                raise SmoothError(
                    f"{record.where} holds a chat, and the model has no chat template. "
                    'Write the chats out as "text", as the model will see them.'
                )
            self._notes.append(
                "The model has no chat template, so prompts and answers are joined by a line break."
            )
            return "\n".join(message["content"] for message in messages)
        try:
            text = tokenizer.apply_chat_template(
                messages,
                tools=record.tools,
                tokenize=False,
                add_generation_prompt=messages[-1]["role"] == "user",
            )
            return str(text.encode().decode())
        except Exception as error:  # a template may raise anything
            raise SmoothError(
                f"The model's chat template refuses {record.where}: {error}"
            ) from None

    def _frame(self, wrapped: list[int]) -> tuple[list[int], list[int]]:
        inner = self.plain("a")
        start = next((i for i in range(len(wrapped)) if wrapped[i : i + len(inner)] == inner), 0)
        return wrapped[:start], wrapped[start + len(inner) :]
