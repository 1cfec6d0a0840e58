"""Counts the long answers that loop or never end. A KL divergence on given text hides both."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Self

import numpy as np

from ray_smooth.corpus.chunks import Corpus
from ray_smooth.corpus.prompts import IN_SERVICE, Prompt

COUNT = 24  # of each model

_OPENING = 32  # tokens of a text that is no chat
_PHRASE, _TAIL = 12, 256  # tokens
_CHANCE = 0.01  # that a sound export is failed by one count


def long_prompts(
    text: Corpus, answers: Sequence[np.ndarray] | None, length: int, longest: int
) -> list[Prompt]:
    """Each sequence up to its last answer, or else its start. They come again with other seeds.

    `answers` marks the assistant's tokens. The model takes `longest` tokens in all.
    """
    starts = []
    for number, (ids, pictures) in enumerate(text.sources):
        head = pictures.length if pictures else 0
        mask_T = answers[number] if answers else np.zeros(len(ids), bool)
        turns = [int(at) + 1 for at in np.flatnonzero(mask_T[1:] & ~mask_T[:-1]) if at >= head]
        end = turns[-1] if turns else head + min(_OPENING, (len(ids) - head + 1) // 2)
        starts.append((ids[:end], pictures, max(min(length, longest - end), 1)))
    return [
        Prompt(f"{seed:x}", *start, IN_SERVICE) for seed, start in zip(range(COUNT), cycle(starts))
    ]


def loops(ids: Sequence[int]) -> bool:
    """Whether most phrases at an answer's end have stood in it before."""
    seen, repeats = set(), []
    for start in range(len(ids) - _PHRASE + 1):
        repeats.append((phrase := tuple(ids[start : start + _PHRASE])) in seen)
        seen.add(phrase)
    return 2 * sum(repeats[-_TAIL:]) > len(repeats[-_TAIL:])


@dataclass(frozen=True)
class Faults:
    """For each of a model's answers. One that loops never ends either."""

    looping: list[bool]
    unended: list[bool]

    @classmethod
    def of(cls, answers: Sequence[Sequence[int]], stops: Collection[int]) -> Self:
        unended = [not ids or ids[-1] not in stops for ids in answers]
        return cls([one and loops(ids) for one, ids in zip(unended, answers, strict=True)], unended)


def failure(original: Faults, export: Faults) -> str | None:
    """What the export does more often than the original, and than chance can explain."""
    for what, theirs, ours in (
        ("loop", original.looping, export.looping),
        ("never end", original.unended, export.unended),
    ):
        # A sign test, on the prompts at which the two differ.
        differ = [own for other, own in zip(theirs, ours, strict=True) if own != other]
        ways = sum(math.comb(len(differ), n) for n in range(sum(differ), len(differ) + 1))
        if ways / 2 ** len(differ) < _CHANCE:
            return (
                f"{sum(ours)} of the export's {len(ours)} long answers {what}, against "
                f"{sum(theirs)} of the original's"
            )
    return None
