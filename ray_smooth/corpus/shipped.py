"""The text of a run that has no data: prompts for the model to answer, and passages beside them."""

import json
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

from ray_smooth.corpus.chat import LEAVES_OUT
from ray_smooth.corpus.encode import Encoder, Example
from ray_smooth.corpus.fields import BadRecord
from ray_smooth.corpus.records import recognize

SHIPPED = Path(__file__).with_name("sample.jsonl")
SHIPPED_HELD_OUT = Path(__file__).with_name("held_out.jsonl")

_HELD_OUT_EVERY = 5  # of each file's records. The others calibrate
_LEAST_ROOM = 0.25  # of a sequence must be left for the answer
_TURN_TOKENS = 12  # that a template puts around a prompt and its answer, roughly
_ANY_REQUEST = "Write a short passage."

Placed = tuple[str, dict[str, Any]]  # a record, after its file and line


class Shipped:
    """Makes sequences of one length. `encoder` says how long, and `seed` which."""

    def __init__(self, encoder: Encoder, seed: int, held_out: bool = False) -> None:
        self._encoder, self._seed, self._held_out = encoder, seed, held_out

    def to_calibrate(self, count: int) -> list[Example]:
        """Half are answers, a quarter continuations, and a quarter passages.

        A model's own text alone would leave it worse in domains that it seldom writes of.
        """
        passages = [*islice(self._packed(self._passages(), as_chat=False), count // 4)]
        answers = self._prompts(-(-count // 2))
        kinds = answers, self._openings(count - len(answers) - len(passages)), passages
        return self._shuffled([one for kind in kinds for one in kind])

    def to_evaluate(self, count: int) -> list[Example]:
        """Answers, or for a model without a chat template continuations."""
        return self._prompts(count) or self._openings(count)

    def passages(self, count: int, tokens: int = 0) -> list[Example]:
        """For a model that cannot write: all the text, as chats if it has a template.

        It comes again in other orders until there are so many `tokens`.
        """
        if self._held_out:
            records = [*self._records("passages"), *_read(SHIPPED_HELD_OUT)]
            as_chats = (self._joined([one], self._encoder.has_template) for one in records)
            return [*islice(filter(None, as_chats), count)]
        asked = [one for one in self._records("prompts") if "prompt" in one[1]]
        found: list[Example] = []
        for turn in range(count):
            records = self._shuffled([*self._passages(), *asked], turn)
            found += islice(self._packed(records, self._encoder.has_template), count - len(found))
            if len(found) == count or sum(len(one.source) for one in found) >= tokens:
                break
        return found

    def _prompts(self, count: int) -> list[Example]:
        """Every other one has a model that can reason do so, which may take all its room."""
        if not self._encoder.has_template:
            return []
        records = (
            (where, record | {"enable_thinking": number % 2 == 0})
            for number, (where, record) in enumerate(self._records("prompts"))
        )
        return self._open(records, count)

    def _openings(self, count: int) -> list[Example]:
        return self._open(self._records("openings"), count)

    def _open(self, records: Iterable[Placed], count: int) -> list[Example]:
        examples = filter(None, (self._example(*one, is_prompt=True) for one in records))
        roomy = (one for one in examples if one.room >= _LEAST_ROOM * self._encoder.length)
        return [*islice(cycle(roomy), count)]

    def _passages(self) -> list[Placed]:
        return self._shuffled([*self._records("passages"), *_read(SHIPPED)])

    def _packed(self, records: Sequence[Placed], as_chat: bool) -> Iterator[Example]:
        """Sequences of as many whole records as fit. A chat's prompts alone make its last turn."""
        some: list[Placed] = []
        total = 0
        for one in records:
            size = sum(map(len, self._encoder.each([*one[1].values()])))
            size += _TURN_TOKENS if as_chat and _answer(one[1]) else 1
            if some and total + size > self._encoder.length:
                yield from filter(None, [self._joined(some, as_chat)])
                some, total = [], 0
            some.append(one)
            total += size
        yield from filter(None, [self._joined(some, as_chat)])

    def _joined(self, records: Sequence[Placed], as_chat: bool) -> Example | None:
        where, values = records[0][0], [value for _, value in records]
        if not as_chat:
            text = "\n\n".join(_answer(value) or value["prompt"] for value in values)
            return self._example(where, {"text": text})
        pairs = ((one.get("prompt", _ANY_REQUEST), _answer(one)) for one in values if _answer(one))
        asked = "\n".join(one["prompt"] for one in values if not _answer(one))
        texts = filter(None, [*chain.from_iterable(pairs), asked])
        turns = [{"role": a, "content": b} for a, b in zip(cycle(("user", "assistant")), texts)]
        return self._example(where, {"messages": turns}) or self._joined(records, as_chat=False)

    def _example(
        self, where: str, value: dict[str, Any], is_prompt: bool = False
    ) -> Example | None:
        """None if the template refuses it or drops some of it, as one that knows no tools does."""
        with suppress(BadRecord):
            draft = replace(self._encoder.draft(recognize(where, value, None)), is_prompt=is_prompt)
            if not any(remark.startswith(LEAVES_OUT) for remark in draft.remarks):
                return self._encoder.example(draft, self._encoder.uncut(draft))
        return None

    def _records(self, name: str) -> list[Placed]:
        records = enumerate(_read(SHIPPED.with_name(f"{name}.jsonl")))
        own = [one for n, one in records if (n % _HELD_OUT_EVERY == 0) == self._held_out]
        return self._shuffled(own)

    def _shuffled(self, items: list[Any], turn: int = 0) -> list[Any]:
        return random.Random(f"{self._seed} {turn}").sample(items, len(items))


def _read(path: Path) -> list[Placed]:
    lines = enumerate(path.read_text("utf-8").splitlines(), 1)
    return [(f"the shipped {path.name}, line {n}", json.loads(line)) for n, line in lines]


def _answer(record: dict[str, Any]) -> str:
    return record.get("completion") or record.get("text", "")
