"""The sequences that the model is to write on, and what becomes of them once it has."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ray_smooth.corpus.encode import Example
from ray_smooth.corpus.pictures import Pictures

Written = Mapping[str, Sequence[int]]  # what follows each prompt, by its key

# Calibration gains by varied text. A figure should be that of answers as a server samples them.
VARIED, IN_SERVICE = 1.0, 0.7  # temperatures


@dataclass(frozen=True)
class Prompt:
    key: str  # a digest of all that its continuation depends on, but for the model
    ids: np.ndarray
    pictures: Pictures | None
    room: int  # the most tokens to add
    temperature: float = 0.0

    @property
    def seed(self) -> int:
        return int(self.key, 16) % 2**31


def prompts_of(examples: Sequence[Example], seed: int, held_out: bool) -> dict[int, Prompt]:
    """Those of the examples that are open, by their numbers. Copies of one get other seeds."""
    found, copies = {}, Counter[bytes]()
    temperature, kind = (IN_SERVICE, "held out ") if held_out else (VARIED, "")
    for number, one in enumerate(examples):
        if one.room:
            content = b"".join(
                [one.source.tobytes(), *(one.pictures.files if one.pictures else ())]
            )
            copies[content] += 1
            key = hashlib.sha256(f"{seed} {one.room} {copies[content]} {kind}".encode() + content)
            found[number] = Prompt(
                key.hexdigest()[:16], one.source, one.pictures, one.room, temperature
            )
    return found


def completed(
    examples: Sequence[Example], seed: int, held_out: bool, written: Written
) -> list[Example]:
    found = list(examples)
    for number, prompt in prompts_of(examples, seed, held_out).items():
        source = np.array([*prompt.ids, *written[prompt.key]], np.int32)
        found[number] = replace(examples[number], source=source, limit=0)
    return found


def at_full_length(example: Example) -> np.ndarray:
    """Its ids, with stand-ins for all that the model may add. A plan needs only their number."""
    return np.pad(example.source, (0, example.room), "edge") if example.room else example.source
