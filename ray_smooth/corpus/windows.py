"""Cuts plain text into windows of tokens, spread over the file."""

import re
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from ray_smooth.corpus.chunks import spread
from ray_smooth.text import open_text

_BLOCK = 1 << 20
_ENCODED = 1 << 17  # at a time: a tokenizer takes over 100 bytes of memory for each character
_CHARACTERS_PER_TOKEN = 12  # more than any usual tokenizer averages


def windows(
    path: Path, count: int, length: int, encode: Callable[[str], list[int]]
) -> list[list[int]]:
    """At most `count` windows that do not overlap. A large file is never held in memory."""
    with open_text(path) as file:
        total = sum(map(len, iter(lambda: file.read(_BLOCK), "")))
    piece = length * _CHARACTERS_PER_TOKEN
    with open_text(path) as file:
        if total <= count * piece:
            ids = array("i")
            while text := file.read(_ENCODED) + file.readline(_ENCODED):
                ids.extend(encode(text))
            whole = len(ids) // length
            starts = spread(whole, count) if whole >= count else range(-(-len(ids) // length))
            return [ids[start * length : (start + 1) * length].tolist() for start in starts]
        found, position = [], 0
        for start in spread(total, count):
            _skip(file, start - position)
            text, position = file.read(piece), start + piece
            space = re.search(r"\s", text[:64])  # begin at a word
            found.append(encode(text[space.start() if start and space else 0 :])[:length])
        return found


def _skip(file: TextIO, characters: int) -> None:
    for done in range(0, characters, _BLOCK):
        file.read(min(_BLOCK, characters - done))
