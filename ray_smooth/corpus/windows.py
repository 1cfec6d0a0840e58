"""Cuts plain text into windows of tokens, spread over the files."""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from ray_smooth.corpus.chunks import spread
from ray_smooth.utils.text import open_text

_BLOCK, _BLOCKS_AT_ONCE = 1 << 17, 4  # a tokenizer takes over 100 bytes for each character
_CHARACTERS_PER_TOKEN = 12  # more than any usual tokenizer averages

Windows = list[list[int]]


def windows(
    paths: Sequence[Path],
    count: int,
    spare: int,
    length: int,
    encode: Callable[[list[str]], Windows],
) -> tuple[Windows, Windows]:
    """At most `count` windows, and `spare` others. None overlap, and no large file is held."""
    total, piece = sum(map(len, _blocks(paths))), length * _CHARACTERS_PER_TOKEN
    if not any(block.strip() for block in _blocks(paths)):
        return [], []
    if total <= 2 * count * piece:
        ids = array("i")
        blocks = _blocks(paths)
        while texts := list(islice(blocks, _BLOCKS_AT_ONCE)):
            ids.extend(chain.from_iterable(encode(texts)))
        whole = len(ids) // length
        chosen = spread(whole, count) if whole >= count else list(range(-(-len(ids) // length)))
        others = sorted(set(range(whole)) - set(chosen))
        first, second = (
            [ids[start * length : (start + 1) * length].tolist() for start in starts]
            for starts in (chosen, [others[index] for index in spread(len(others), spare)])
        )
        return first, second
    chosen = spread(total, count)
    gap = total // count
    each = min(-(-spare // count), gap // piece - 1)  # spare windows after each chosen one
    starts_between = [start + gap * n // (each + 1) for start in chosen for n in range(1, each + 1)]
    between = [starts_between[index] for index in spread(len(starts_between), spare)]
    found = {}
    for start, text in _pieces(paths, sorted(chosen + between), piece):
        space = re.search(r"\s", text[:64])  # begin at a word
        found[start] = encode([text[space.start() if start and space else 0 :]])[0][:length]
    return [found[start] for start in chosen], [found[start] for start in between]


def _pieces(paths: Sequence[Path], starts: Sequence[int], size: int) -> Iterator[tuple[int, str]]:
    blocks, held, position = _blocks(paths), "", 0
    for start in starts:
        while position + len(held) < start + size and (block := next(blocks, "")):
            dropped = min(start - position, len(held))
            held, position = held[dropped:] + block, position + dropped
        yield start, held[start - position : start - position + size]


def _blocks(paths: Sequence[Path]) -> Iterator[str]:
    """The files' text, a line break between them, without the blank lines at their ends."""
    joint = ""
    for path in paths:
        with open_text(path) as file:
            started, blank = False, 0
            while text := file.read(_BLOCK) + file.readline(_BLOCK):
                if not started:
                    text = text.lstrip("\n")
                if kept := text.rstrip("\n"):
                    yield ("\n" * min(blank, _BLOCK) if started else joint) + kept
                    started, blank, joint = True, 0, "\n"
                blank += len(text) - len(kept)
