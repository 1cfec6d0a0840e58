"""Streams the rows of CSV and Parquet files and of Hugging Face datasets, each with its place."""

import csv
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from ray_smooth.corpus.json_values import RECORD_CHARACTERS, too_long
from ray_smooth.corpus.records import is_chat
from ray_smooth.errors import SmoothError
from ray_smooth.utils.text import COMPRESSED, DAMAGE, open_bytes, open_text

DATASET_RECORDS = 200_000  # of a streamed dataset, which may be terabytes long

Rows = Iterator[tuple[str, Any]]

_SEPARATORS, _NO_SEPARATOR = ",;\t|", "\x1f"


def csv_rows(path: Path, known: Callable[[str], bool]) -> Rows:
    """The rows of a CSV file whose first line is the header.

    The separator is the one that sets a `known` column apart.
    """
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARACTERS))
    with open_text(path) as file:
        lines = enumerate(_lines(path, file), 1)
        number, first = next(((n, x) for n, x in lines if x.strip(f" \n{_SEPARATORS}")), (0, ""))
        if stated := re.fullmatch(r"sep=(.)\n", first):  # as Excel writes it
            number, first = next(lines, (number, ""))
        if not first:
            return
        separator = stated[1] if stated else _separator(path, number, first, known)
        text = itertools.chain([first], (line for _, line in lines))
        reader = csv.reader(text, delimiter=separator, strict=True)
        where = f"{path}, line {number}"
        try:
            header = next(reader)
            while len(header) > 1 and not header[-1]:  # text must not spill into a spare column
                header.pop()
            if len(named := [name for name in header if name]) > len(set(named)):
                raise SmoothError(f"{where} names a column twice. Keep one.")
            where = f"{path}, line {number + reader.line_num}"
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield where, _row(where, header, cells)
                where = f"{path}, line {number + reader.line_num}"
        except csv.Error as error:
            raise SmoothError(f"{where} is not valid CSV ({error}). Check its quotes.") from None


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > RECORD_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        yield line


def _separator(path: Path, number: int, header: str, known: Callable[[str], bool]) -> str:
    usual = "\t" if ".tsv" in path.name.lower() else ","
    # A single column has no separator, so a spreadsheet may leave its commas unquoted.
    for separator in (_NO_SEPARATOR, usual, *_SEPARATORS):
        if any(known(name.strip(' "\n')) for name in header.split(separator)):
            return separator
    raise SmoothError(
        f"{path}, line {number} must be the header, and names no column of text: "
        f"{header.strip()[:200]!r}. Remove any title above the header, or set data.column."
    )


def _row(where: str, header: list[str], cells: list[str]) -> dict[str, Any]:
    if len(cells) < len(header) or any(cells[len(header) :]):
        raise SmoothError(
            f"{where} has {len(cells)} cells, and the header has {len(header)}. "
            "Put quotes around text that holds the separator or a line break."
        )
    return dict(zip(header, map(_cell, cells), strict=False))


def _cell(text: str) -> Any:
    """A cell's value: a chat if it holds one as JSON, and else its text."""
    with suppress(ValueError, RecursionError):
        if text.startswith("[") and is_chat(value := json.loads(text)):
            return value
    return text


def parquet_rows(path: Path) -> Rows:
    try:
        with ExitStack() as stack:
            source: Any = path
            if path.suffix.lower() in COMPRESSED:  # Parquet is read from its end
                source = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stack.enter_context(open_bytes(path)), source)
            file = stack.enter_context(
                pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            )
            rows = (row for batch in file.iter_batches(64) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", row
    except (*DAMAGE, ValueError, OverflowError, pa.ArrowException) as error:
        raise SmoothError(f"{path} is not a whole Parquet file ({error}).") from None


def dataset_rows(name: str, subset: str | None, split: str, seed: int, notes: list[str]) -> Rows:
    try:
        import datasets
    except ImportError:
        raise SmoothError(
            f"{name} is no file, and reading it as a Hugging Face dataset needs ray-smooth's "
            "datasets extra."
        ) from None
    try:
        if Path(name, "state.json").is_file():
            rows = datasets.load_from_disk(name)
        elif Path(name, "dataset_dict.json").is_file():
            rows = datasets.load_from_disk(name)[split]
        else:
            rows = datasets.load_dataset(name, subset, split=split, streaming=True)
            if rows.num_shards > 1:
                rows = rows.shuffle(seed=seed, buffer_size=1)  # the order of its files
        for number, row in enumerate(rows, 1):
            if number > DATASET_RECORDS and isinstance(rows, datasets.IterableDataset):
                notes.append(
                    f"Only {DATASET_RECORDS:,} records of {name} are read and sampled from."
                )
                return
            yield f"{name}, row {number}", row
    except Exception as error:  # its loaders raise their own errors, and their transport's
        cause = str(error).strip().partition("\n")[0][:300]
        raise SmoothError(
            f"{name} is no file, and cannot be read as a Hugging Face dataset "
            f"({type(error).__name__}: {cause}). Check it, data.subset and data.split."
        ) from None
