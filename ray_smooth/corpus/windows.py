"""Cuts plain text into windows of tokens, spread over the files."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

from ray_smooth.corpus.chunks import spread
from ray_smooth.utils.text import open_text

_BLOCK, _BLOCKS_AT_ONCE = 1 << 17, 4  # a tokenizer takes over 100 bytes for each character
_CHARACTERS_PER_TOKEN = 12  # more than any usual tokenizer averages

Encode = Callable[[list[str]], list[list[int]]]


class Window(NamedTuple):
    ids: list[int]
    where: str  # the file and the line in which it starts


class _Block(NamedTuple):
    text: str
    path: Path
    line: int  # of its first character

    def where(self, lines_before: int) -> str:
        return f"{self.path}, line {max(self.line + lines_before, 1)}"


def windows(
    paths: Sequence[Path], count: int, spare: int, length: int, encode: Encode
) -> tuple[list[Window], list[Window]]:
    """At most `count` windows, and `spare` others. None overlap, and no large file is held."""
    total, piece = sum(len(block.text) for block in _blocks(paths)), length * _CHARACTERS_PER_TOKEN
    if not any(block.text.strip() for block in _blocks(paths)):
        return [], []
    if total <= 2 * count * piece:
        return _from_all_tokens(paths, count, spare, length, encode)
    chosen = spread(total, count)
    gap = total // count
    each = min(-(-spare // count), gap // piece - 1)  # spare windows after each chosen one
    starts_between = [start + gap * n // (each + 1) for start in chosen for n in range(1, each + 1)]
    between = [starts_between[index] for index in spread(len(starts_between), spare)]
    found = {}
    for start, text, where in _pieces(paths, sorted(chosen + between), piece):
        space = re.search(r"\s", text[:64])  # begin at a word
        ids = encode([text[space.start() if start and space else 0 :]])[0]
        found[start] = Window(ids[:length], where)
    return [found[start] for start in chosen], [found[start] for start in between]


def _from_all_tokens(
    paths: Sequence[Path], count: int, spare: int, length: int, encode: Encode
) -> tuple[list[Window], list[Window]]:
    """For a text that is so short that the windows may have to lie side by side."""
    ids, places = array("i"), []
    blocks = _blocks(paths)
    while some := list(islice(blocks, _BLOCKS_AT_ONCE)):
        for block, own in zip(some, encode([block.text for block in some]), strict=True):
            # Lines that are tokenized alone give nearly as many tokens as they do in the block.
            ends = list(accumulate(map(len, encode([f"{x}\n" for x in block.text.split("\n")]))))
            for token in range(-len(ids) % length, len(own), length):
                places.append(block.where(bisect_right(ends, token * ends[-1] / len(own))))
            ids.extend(own)
    whole = len(ids) // length
    chosen = spread(whole, count) if whole >= count else list(range(len(places)))
    others = sorted(set(range(whole)) - set(chosen))
    first, second = (
        [Window(ids[n * length : (n + 1) * length].tolist(), places[n]) for n in numbers]
        for numbers in (chosen, [others[index] for index in spread(len(others), spare)])
    )
    return first, second


def _pieces(
    paths: Sequence[Path], starts: Sequence[int], size: int
) -> Iterator[tuple[int, str, str]]:
    """Each start, with `size` characters from there and its place."""
    blocks, end = _blocks(paths), 0
    held: list[tuple[int, _Block]] = []  # each with the number of its first character
    for start in starts:
        while end < start + size and (block := next(blocks, None)):
            held = [one for one in held if one[0] + len(one[1].text) > start] + [(end, block)]
            end += len(block.text)
        held = [one for one in held if one[0] + len(one[1].text) > start]
        (position, first), text = held[0], "".join(one.text for _, one in held)
        offset = start - position
        yield start, text[offset : offset + size], first.where(text.count("\n", 0, offset))


def _blocks(paths: Sequence[Path]) -> Iterator[_Block]:
    """The files' text, a line break between them, without the blank lines at their ends."""
    joint = ""
    for path in paths:
        with open_text(path) as file:
            started, blank, line = False, 0, 1
            while text := file.read(_BLOCK) + file.readline(_BLOCK):
                line += text.count("\n")
                if not started:
                    text = text.lstrip("\n")
                if kept := text.rstrip("\n"):
                    before = "\n" * min(blank, _BLOCK) if started else joint
                    yield _Block(before + kept, path, line - text.count("\n") - len(before))
                    started, blank, joint = True, 0, "\n"
                blank += len(text) - len(kept)
