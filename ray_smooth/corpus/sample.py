"""Draws a seeded sample of examples from all over the user's data, in one pass."""

import heapq
import random
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ray_smooth.corpus import tables
from ray_smooth.corpus.encode import Encoder, Example
from ray_smooth.corpus.files import Format, dataset_name, find_files
from ray_smooth.corpus.json_values import json_values
from ray_smooth.corpus.records import Record, has_shape, is_known, recognize
from ray_smooth.corpus.windows import windows
from ray_smooth.settings.schema import Data


def sample(
    key: str, data: Data, spare: int, seed: int, encoder: Encoder, notes: list[str]
) -> tuple[list[Example], list[Example]]:
    """Draw at most `data.samples` examples, and `spare` others, which do not change the first."""
    assert data.path
    if name := dataset_name(data.path):
        rows = tables.dataset_rows(name, data.subset, data.split, seed, notes)
    else:
        files, left_out = find_files(key, data.path)
        notes += left_out
        if "text" in files.values():
            parts = windows(list(files), data.samples, spare, encoder.room, encoder.each)
            first, second = ([(encoder.wrap(ids), None) for ids in some if ids] for some in parts)
            return list(first), list(second)
        rows = _rows(files, data.column)
    records, (empty, first_empty) = _draw(rows, data, spare, seed)
    if empty:
        notes.append(f"Left out {empty:,} empty records, the first at {first_empty}.")
    chosen, others = (
        [encoder.example(record) for _, record in sorted(some, key=lambda pair: pair[0])]
        for some in (records[: data.samples], records[data.samples :])
    )
    return chosen, others


def _rows(files: Mapping[Path, Format], column: str | None) -> tables.Rows:
    known = partial(is_known, column=column)
    for path, kind in files.items():
        if kind == "csv":
            yield from tables.csv_rows(path, known)
        elif kind == "parquet":
            yield from tables.parquet_rows(path)
        else:
            for where, value in json_values(path):
                yield from _unwrapped(where, value, column)


def _unwrapped(where: str, value: Any, column: str | None) -> Iterator[tuple[str, Any]]:
    """Take the records out of an object that only wraps their list, such as {"data": [...]}."""
    if isinstance(value, dict) and not has_shape(value, column):
        lists = [items for items in value.values() if isinstance(items, list) and items]
        first = lists[0][0] if len(lists) == 1 else None
        if isinstance(first, dict) and has_shape(first, column):
            yield from ((f"{where}, record {n}", item) for n, item in enumerate(lists[0], 1))
            return
    yield where, value


def _draw(
    rows: tables.Rows, data: Data, spare: int, seed: int
) -> tuple[list[tuple[int, Record]], tuple[int, str]]:
    """The numbered records that drew the largest lots, best first, and the empty ones."""
    chance, empty, first_empty = random.Random(seed), 0, ""
    kept: list[tuple[float, int, Record]] = []
    for number, (where, value) in enumerate(rows):
        record = recognize(where, value, data.column)
        if record.empty:
            empty, first_empty = empty + 1, first_empty or where
        elif len(kept) < data.samples + spare:
            heapq.heappush(kept, (chance.random(), number, record))
        else:
            heapq.heappushpop(kept, (chance.random(), number, record))
    return [entry[1:] for entry in sorted(kept, reverse=True)], (empty, first_empty)
