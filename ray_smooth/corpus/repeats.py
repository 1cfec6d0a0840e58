"""Finds the tokens that sequences share, so that a shared prefix cannot crowd out what follows.

A token's context is the `CONTEXT` tokens that end with it. It counts as shared if another sequence
has the same context anywhere, so a prompt still counts after a date or a name that varies in it.
"""

import zlib
from collections.abc import Sequence

import numpy as np

from ray_smooth.corpus.encode import Example

CONTEXT = 32

_MULTIPLIER = 0x9E3779B97F4A7C15
_HEAD = 8  # the first tokens of a prefix, on which attention rests


def contexts(ids: Sequence[int] | np.ndarray) -> np.ndarray:
    """A 64-bit hash of each token's context."""
    hashes, span = np.asarray(ids, np.uint64) + np.uint64(1), 1
    while span < CONTEXT:
        hashes[span:] = hashes[span:] + hashes[:-span] * np.uint64(pow(_MULTIPLIER, span, 2**64))
        span *= 2
    return hashes


def found_in(hashes: Sequence[np.ndarray], least: int) -> np.ndarray:
    """The contexts, sorted, that at least this many of the sequences have."""
    each = [np.unique(own) for own in hashes]
    values, counts = np.unique(np.concatenate([np.empty(0, np.uint64), *each]), return_counts=True)
    return values[counts >= least]


def among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Marks the hashes that are in the sorted `known`."""
    if not len(known):
        return np.zeros(len(hashes), bool)
    return known[np.searchsorted(known, hashes).clip(max=len(known) - 1)] == hashes


def repeated_share(examples: Sequence[Example]) -> float:
    """The share of tokens whose context an earlier example has.

    The prompts of one template are much alike, so they do not count until they are answered.
    """
    if not (sequences := [_with_own_pieces(one) for one in examples if not one.room]):
        return 0.0
    hashes = np.concatenate([contexts(ids) for ids in sequences])
    owner = np.repeat(np.arange(len(sequences)), list(map(len, sequences)))
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return float(np.mean(owner[first][inverse] != owner))


def _with_own_pieces(example: Example) -> np.ndarray:
    """Its ids, in which the pieces of its pictures differ from those of other pictures."""
    if not (pictures := example.pictures):
        return example.source
    own = np.int64(zlib.crc32(b"".join(pictures.files)))
    return np.where(example.source == pictures.token, own, example.source)


def prefix_length(is_shared: np.ndarray, gap: int) -> int:
    """The length of the start in which shared tokens lead the others by most.

    It ends before the first `gap` tokens in a row that are the sequence's own.
    """
    shared = np.concatenate([[0], np.cumsum(is_shared)])
    gaps = np.flatnonzero(shared[gap:] == shared[:-gap])
    lead = (2 * shared - np.arange(len(shared)))[: gaps[0] + 1 if len(gaps) else None]
    return int(lead.argmax())


def shortened(ids: np.ndarray, prefix: int, length: int, turn: int) -> tuple[np.ndarray, int]:
    """At most `length` tokens, of which about a quarter are from the prefix, and that number.

    Those are the prefix's first tokens, its last ones, and a stretch from between them. The
    stretch moves on with each `turn`, so that the sequences together show all of the prefix.
    """
    head, tail = min(_HEAD, length // 8), min(CONTEXT, length // 8)
    size = length // 4 - tail
    middle = ids[head : prefix - tail]
    stretches = max(-(-len(middle) // max(size, 1)), 1)
    stretch = middle[turn % stretches * size :][:size]
    kept = np.concatenate([ids[:head], stretch, ids[prefix - tail : prefix]])
    return np.concatenate([kept, ids[prefix:]])[:length], len(kept)
