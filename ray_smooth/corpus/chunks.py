"""Chunks: the numbered units of calibration work. The data alone decides them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ray_smooth.corpus.pictures import Pictures

_MIN_TOKENS, _MAX_TOKENS = 1024, 65536
_CHUNKS = 16  # between those sizes
_SAMPLED_CHUNKS = 8

INPUT_NAMES = {"source": "input_ids", "target": "decoder_input_ids"}  # in transformers

Streams = Mapping[str, Sequence[np.ndarray]]  # "source", and "target" for an encoder-decoder


@dataclass(frozen=True)
class Chunk:
    number: int
    streams: Streams
    pictures: Mapping[int, Pictures] = field(default_factory=dict)  # by the sequence's number

    @property
    def sources(self) -> list[tuple[np.ndarray, Pictures | None]]:
        return [(ids, self.pictures.get(n)) for n, ids in enumerate(self.streams["source"])]

    @property
    def lengths(self) -> dict[str, list[int]]:
        return {name: [len(ids) for ids in stream] for name, stream in self.streams.items()}

    @property
    def tokens(self) -> int:
        return sum(map(sum, self.lengths.values()))


@dataclass(frozen=True)
class Corpus:
    chunks: tuple[Chunk, ...]
    origin: str
    places: Sequence[str] = ()  # each sequence's file and line, where they are known
    left_out: Mapping[str, int] = field(default_factory=dict)  # sequences that lack a kind of media

    @property
    def sources(self) -> list[tuple[np.ndarray, Pictures | None]]:
        return [one for chunk in self.chunks for one in chunk.sources]

    @property
    def most_pictures(self) -> int:
        """In one sequence."""
        return max(len(pictures.files) if pictures else 0 for _, pictures in self.sources)

    @property
    def tokens(self) -> int:
        return sum(chunk.tokens for chunk in self.chunks)

    @property
    def text_tokens(self) -> int:
        """Those that are no piece of a picture."""
        return self.tokens - sum(int((ids == one.token).sum()) for ids, one in self.sources if one)

    @property
    def positions(self) -> int:
        """The tokens whose predictions count. In an encoder-decoder, those of the targets."""
        pairs = zip(self.predicted, self.sources, strict=True)
        return sum(int(scored(ids, pictures).sum()) for ids, (_, pictures) in pairs)

    @property
    def predicted(self) -> list[np.ndarray]:
        """The sequences that have logits."""
        return [ids for c in self.chunks for ids in c.streams.get("target", c.streams["source"])]

    @property
    def sequences(self) -> int:
        return sum(len(chunk.streams["source"]) for chunk in self.chunks)

    @property
    def longest(self) -> int:
        return max(max(chunk.lengths["source"]) for chunk in self.chunks)

    @property
    def row_chunks(self) -> list[int]:
        """The chunks that rows are sampled from."""
        return spread(len(self.chunks), _SAMPLED_CHUNKS)

    def digest(self) -> str:
        tokens = hashlib.sha256()
        for chunk in self.chunks:
            tokens.update(repr(chunk.lengths).encode())
            for stream in chunk.streams.values():
                tokens.update(np.concatenate(stream).astype("<i4").tobytes())
            for file in (file for one in chunk.pictures.values() for file in one.files):
                tokens.update(file)
        return tokens.hexdigest()[:16]


def scored(ids: np.ndarray, pictures: Pictures | None) -> np.ndarray:
    """Marks the positions whose predictions count. A model never learns to predict a picture."""
    in_picture = ids == (pictures.token if pictures else -1)
    return ~(in_picture | np.append(in_picture[1:], False))


def spread(total: int, count: int) -> list[int]:
    """At most `count` indices, evenly spaced over `total`."""
    count = min(count, total)
    return [index * total // count for index in range(count)]


def runs(lengths: Sequence[int], tokens: int, sequences: int | None = None) -> list[slice]:
    """Runs of whole sequences, each within the limits unless it is a single sequence."""
    found, start, total = [], 0, 0
    for index, length in enumerate(lengths):
        if index > start and (total + length > tokens or index - start == sequences):
            found.append(slice(start, index))
            start, total = index, 0
        total += length
    return [*found, slice(start, len(lengths))]


def make_chunks(streams: Streams, pictures: Sequence[Pictures | None] = ()) -> tuple[Chunk, ...]:
    lengths = [sum(map(len, example)) for example in zip(*streams.values(), strict=True)]
    size = min(max(sum(lengths) // _CHUNKS, _MIN_TOKENS), _MAX_TOKENS)
    return tuple(
        Chunk(
            number,
            {name: stream[run] for name, stream in streams.items()},
            {n: one for n, one in enumerate(pictures[run]) if one},
        )
        for number, run in enumerate(runs(lengths, size))
    )


def parts(corpus: Corpus, tokens: int) -> list[Corpus]:
    """The corpus in runs of whole chunks, each of at most `tokens` unless it is a single chunk."""
    sizes = [chunk.tokens for chunk in corpus.chunks]
    return [Corpus(corpus.chunks[run], corpus.origin) for run in runs(sizes, tokens)]


def excerpt(corpus: Corpus, tokens: int, length: int) -> Corpus:
    """The starts of the longest sequences, as one chunk. All those of a stream are equally long.

    It is text alone: a picture leaves only its placeholder.
    """
    names = list(corpus.chunks[0].streams)
    examples = [one for chunk in corpus.chunks for one in zip(*chunk.streams.values(), strict=True)]
    for number, (ids, pictures) in enumerate(corpus.sources):
        if pictures:
            examples[number] = (pictures.unexpanded(ids),)
    examples.sort(key=lambda example: -len(example[0]))

    def cut(count: int) -> int:
        return min(len(examples[count - 1][0]), length, tokens // count)

    count = max(range(1, len(examples) + 1), key=lambda count: count * cut(count))
    streams = {}
    for name, sequences in zip(names, zip(*examples[:count], strict=True), strict=True):
        shortest = min(cut(count), *map(len, sequences))
        streams[name] = [ids[:shortest] for ids in sequences]
    return Corpus((Chunk(0, streams),), corpus.origin)
