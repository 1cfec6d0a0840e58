"""Streams the values of any kind of data that holds records, each with its place."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ray_smooth.corpus import tables
from ray_smooth.corpus.csv_table import csv_rows
from ray_smooth.corpus.fields import NESTING, Rows, plain_key
from ray_smooth.corpus.files import Format
from ray_smooth.corpus.json_values import json_values
from ray_smooth.corpus.records import has_shape, is_known
from ray_smooth.settings.schema import Data
from ray_smooth.utils.notes import note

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


def file_rows(path: Path, kind: Format, data: Data, pictures: bool, is_only_file: bool) -> Rows:
    """Without `pictures`, a column of those is not decoded."""
    column = data.column
    if kind == "csv":
        yield from csv_rows(path, partial(is_known, column=column), data.quotes)
    elif kind == "parquet":
        yield from tables.parquet_rows(path, column, pictures)
    else:
        values = json_values(path)
        first = list(islice(values, 2))
        whole_file = len(first) == 1
        for where, value in chain((first.pop(0) for _ in range(len(first))), values):
            frame = _data_frame(value, whole_file)
            if frame and has_shape(frame[0], column):
                yield from _numbered(where, frame)
            else:
                yield from _unwrapped(where, value, column, whole_file and is_only_file)


def _data_frame(value: Any, whole_file: bool) -> list[dict[str, Any]]:
    """The rows of an object that pandas' `to_json` wrote by columns, by index or split."""
    if not isinstance(value, dict) or not value:
        return []
    if {"columns", "data"} <= value.keys() <= {"columns", "index", "data"}:
        with suppress(TypeError, ValueError):
            return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    parts = list(value.values())
    if not all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return []
    if all(key.isdecimal() for key in value):
        return parts
    # Labels that are no numbers could be the keys of a logged request.
    labelled = whole_file and len(parts[0]) > 1 and not has_shape(parts[0], None)
    if labelled or all(label.isdecimal() for label in parts[0]):
        return [{name: part[label] for name, part in value.items()} for label in parts[0]]
    return []


def _numbered(where: str, records: Sequence[Any]) -> Rows:
    return ((f"{where}, record {number}", one) for number, one in enumerate(records, 1))


def _unwrapped(
    where: str, value: Any, column: str | None, alone: bool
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
        note(
            f"{where} has the keys of a record, and lists records under {keys[0]!r}. Only those "
            "in the list are read."
        )
    yield from _numbered(where, value[keys[0]])
