"""Tells text that calibration has seen from text that it has not, and stores both kinds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_smooth.corpus import repeats
from ray_smooth.corpus.encode import Example
from ray_smooth.corpus.pictures import Pictures
from ray_smooth.errors import SmoothError
from ray_smooth.utils.records import atomic
from ray_smooth.utils.upgrade import DATA_METADATA, check_data, upgrade_text

_COMMON = 3  # a context that so many sequences have is a template's, and proves no copy
_END = 4  # tokens. At a window's very end, a word may be cut into other tokens
_PICTURES = pa.struct(
    {"files": pa.list_(pa.large_binary()), "text": pa.string(), "prompt": pa.list_(pa.int32())}
    | dict.fromkeys(("length", "token"), pa.int64())
)


@dataclass(frozen=True)
class CalibrationText:
    """The sequences that statistics are collected on, and those that are held out from them."""

    used: Sequence[Example]
    length: int  # that the used ones were cut to
    held_out: Sequence[Example] = ()
    origin: str = ""  # of the held-out ones

    def unseen(
        self, candidates: Sequence[Example], length: int, apart: bool = False
    ) -> list[Example]:
        """The candidates, cut to `length`, without those that repeat a used sequence.

        A record does so if it starts like one, or if most of its own tokens are in one. A window
        of plain text does so if it overlaps one, unless they were cut `apart` in one pass.
        A chat with pictures does so only if a used one has the same pictures and text.
        """
        candidates = cut_to(candidates, length)
        start = min(self.length, length) - 1  # an end token may follow a cut
        starts = {one.source[:start].tobytes() for one in self.used}
        theirs = [repeats.contexts(one.source) for one in self.used]
        ours = [repeats.contexts(one.source) for one in candidates]
        seen, common = repeats.found_in(theirs, 1), repeats.found_in(theirs + ours, _COMMON)

        shown = {_with_pictures(one, start) for one in self.used if one.pictures}

        def is_new(one: Example, hashes: np.ndarray) -> bool:
            if one.pictures:
                return _with_pictures(one, start) not in shown
            hashes = hashes[max(repeats.CONTEXT, one.prefix) :]
            known = repeats.among(hashes, seen)
            if one.source[:start].tobytes() in starts or (one.prefix and known.all()):
                return False
            own = known[~repeats.among(hashes, common)]
            if not one.window:
                return bool(own.sum() <= len(own) / 2)
            # An overlap reaches one of its ends, or is a whole window. Other matches are phrases.
            at_an_end = own[:_END].any() or own[-_END:].any()
            return apart or not (at_an_end or own.sum() > max(self.length, len(own)) // 4)

        return [one for one, hashes in zip(candidates, ours, strict=True) if is_new(one, hashes)]

    def save(self, path: Path) -> None:
        every, ids = [*self.used, *self.held_out], pa.list_(pa.int32())
        columns = {
            "held_out": [False] * len(self.used) + [True] * len(self.held_out),
            "source": pa.array([one.source for one in every], ids),
            "target": pa.array([one.target for one in every], ids),
            "where": [one.where for one in every],
            "left_out": pa.array([one.left_out for one in every], pa.list_(pa.string())),
            "pictures": pa.array([one.pictures and vars(one.pictures) for one in every], _PICTURES),
        }
        metadata = DATA_METADATA | {"length": str(self.length), "origin": json.dumps(self.origin)}
        with atomic(path) as temporary:
            pq.write_table(pa.table(columns, metadata=metadata), temporary)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with pq.ParquetFile(path) as file:
                table = file.read()
            about = {key.decode(): json.loads(text) for key, text in table.schema.metadata.items()}
            check_data(about, path)
            found: dict[bool, list[Example]] = {False: [], True: []}
            for row in map(upgrade_text, table.to_pylist()):
                found[row["held_out"]].append(_example(row))
            return cls(found[False], about["length"], found[True], about["origin"])
        except (OSError, LookupError, ValueError, pa.ArrowException) as error:
            raise SmoothError(f"{path} is damaged ({error}). Calibrate again.") from None


def _example(row: dict[str, Any]) -> Example:
    shown = row["pictures"]
    return Example(
        np.array(row["source"], np.int32),
        None if row["target"] is None else np.array(row["target"], np.int32),
        where=row["where"],
        pictures=shown and Pictures(**shown | {"prompt": np.array(shown["prompt"], np.int32)}),
        left_out=tuple(row["left_out"]),
    )


def _with_pictures(example: Example, length: int) -> tuple[bytes, ...]:
    assert example.pictures
    return example.source[: example.head + length].tobytes(), *example.pictures.files


def cut_to(examples: Sequence[Example], length: int) -> list[Example]:
    """The examples' starts, without those that have no token to predict."""
    return [
        replace(
            one,
            source=one.source[: one.head + length],
            limit=min(one.limit, length),
            target=None if one.target is None else one.target[:length],
        )
        for one in examples
        if len(one.source if one.target is None else one.target) + one.room > 1
    ]
