"""Streams the values of any kind of data that holds records, each with its place."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ray_smooth.corpus import tables
from ray_smooth.corpus.fields import NESTING, plain_key
from ray_smooth.corpus.files import Format
from ray_smooth.corpus.json_values import json_values
from ray_smooth.corpus.records import has_shape, is_known
from ray_smooth.corpus.tables import Rows

_USUAL_WRAPPERS = ("data", "records", "rows", "examples", "samples", "items", "train")


def listed_rows(records: Sequence[Any]) -> Rows:
    return ((f"data[{index}]", _as_json(record)) for index, record in enumerate(records))


def _as_json(value: Any, depth: int = 0) -> Any:
    """The value with lists for its arrays and tuples, and None for pandas' NaN."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping) and depth <= NESTING:
        return {key: _as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth <= NESTING:
        return [item if type(item) is int else _as_json(item, depth + 1) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def file_rows(files: Mapping[Path, Format], column: str | None, notes: list[str]) -> Rows:
    for path, kind in files.items():
        if kind == "csv":
            yield from tables.csv_rows(path, partial(is_known, column=column), notes)
        elif kind == "parquet":
            yield from tables.parquet_rows(path, column, notes)
        else:
            values = json_values(path)
            first = list(islice(values, 2))
            alone = len(first) == len(files) == 1
            for where, value in chain((first.pop(0) for _ in range(len(first))), values):
                yield from _unwrapped(where, value, column, alone, notes)


def _unwrapped(
    where: str, value: Any, column: str | None, alone: bool, notes: list[str]
) -> Iterator[tuple[str, Any]]:
    """Take the records out of an object that wraps their list, such as {"data": [...]}.

    An object that could be a record itself counts as a wrapper only if it is `alone` in the data,
    and has the list under a usual name.
    """
    is_record = has_shape(value, column)
    keys = [
        key
        for key, items in (value.items() if isinstance(value, dict) else ())
        if isinstance(items, list) and items and has_shape(items[0], column)
        if not is_record or (alone and plain_key(key) in _USUAL_WRAPPERS)
    ]
    if len(keys) != 1:
        yield where, value
        return
    if is_record:
        notes.append(
            f"{where} has the keys of a record, and lists records under {keys[0]!r}. Only those "
            "in the list are read."
        )
    yield from ((f"{where}, record {n}", item) for n, item in enumerate(value[keys[0]], 1))
