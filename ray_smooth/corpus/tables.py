"""Streams the rows of CSV and Parquet files and of Hugging Face datasets, each with its place."""

import csv
import itertools
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from ray_smooth.corpus.beside import UNDECODED, is_media
from ray_smooth.corpus.fields import BadRecord, parse, without_nulls
from ray_smooth.corpus.json_values import RECORD_CHARACTERS, too_long
from ray_smooth.corpus.messages import is_chat
from ray_smooth.corpus.records import has_shape, is_read
from ray_smooth.errors import SmoothError
from ray_smooth.settings.schema import Data
from ray_smooth.utils.text import COMPRESSED, DAMAGE, open_bytes, open_text

DATASET_RECORDS = 200_000  # of a streamed dataset, which may be terabytes long

Rows = Iterator[tuple[str, Any]]  # a value may be a BadRecord

_SEPARATORS, _NO_SEPARATOR = ",;\t|", "\x1f"
_TITLE_LINES = 10  # at most, above a header
_LIKE_MESSAGES = re.compile(r"""\[?\s*\{\s*['"](role|from|content|value)['"]\s*:""")


def csv_rows(path: Path, known: Callable[[str], bool], notes: list[str]) -> Rows:
    """The rows of a CSV file. Its header is the first line that names a `known` column."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARACTERS))
    with open_text(path, lenient=True) as file:
        lines = enumerate(_lines(path, file), 1)
        if not (found := _header(path, lines, known, notes)):
            return
        number, first, separator = found
        raw: list[str] = []  # the lines of the row that is being read

        def remembered() -> Iterator[str]:
            for line in itertools.chain([first], (line for _, line in lines)):
                raw.append(line)
                yield line

        reader = csv.reader(remembered(), delimiter=separator, strict=True)
        header: list[str] = []
        noted = False
        while True:
            where = f"{path}, line {number + reader.line_num}"
            raw.clear()
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                message = f"{where} is not valid CSV ({error}). Check its quotes."
                if len(raw) > 1 or not header:  # it may have swallowed any number of rows
                    raise SmoothError(message) from None
                yield where, BadRecord(message, "not valid CSV")
                continue
            if not header:
                header = _names(where, cells)
            elif any(cell.strip() for cell in cells):
                if not noted and _may_be_rows(raw, separator, len(header)):
                    noted = True
                    notes.append(
                        f"A quoted cell at {where} runs over {len(raw)} lines that could be rows. "
                        "It is read as one cell. If they are rows whose text has quotes, save the "
                        "table as JSON Lines."
                    )
                yield where, _row(where, header, cells)


def find_separator(header: str, usual: str, known: Callable[[str], bool]) -> str | None:
    """The separator that sets a `known` column apart in this line."""
    # A single column has no separator, so a spreadsheet may leave its commas unquoted.
    for separator in (_NO_SEPARATOR, usual, *_SEPARATORS):
        if any(known(name.strip(' "\n')) for name in header.split(separator)):
            return separator
    return None


def _header(
    path: Path, lines: Iterator[tuple[int, str]], known: Callable[[str], bool], notes: list[str]
) -> tuple[int, str, str] | None:
    """The header's number, its line and the separator. None for an empty file."""
    usual, stated = "\t" if ".tsv" in path.name.lower() else ",", None
    titles: list[tuple[int, str]] = []
    for number, line in lines:
        if not titles and (match := re.fullmatch(r"sep=(.)\n", line)):  # as Excel writes it
            stated = match[1]
        elif separator := find_separator(line, stated or usual, known):
            if titles:
                notes.append(
                    f"The header of {path} is on line {number}. What is above is not read."
                )
            return number, line, stated or separator
        elif line.strip(f" \n{_SEPARATORS}"):
            titles.append((number, line))
        if len(titles) > _TITLE_LINES:
            break
    if titles:
        raise SmoothError(
            f"{path} has no header that names a column of text. Line {titles[0][0]} is "
            f"{titles[0][1].strip()[:200]!r}. Add a header, or set data.column."
        )
    return None


def _names(where: str, header: list[str]) -> list[str]:
    while len(header) > 1 and not header[-1]:  # text must not spill into a spare column
        header.pop()
    if len(named := [name for name in header if name]) > len(set(named)):
        raise SmoothError(f"{where} names a column twice. Keep one.")
    return header


def _may_be_rows(lines: list[str], separator: str, columns: int) -> bool:
    """Whether a quoted cell runs over lines that each have the cells of a whole row.

    TSV is often written without any quoting. Prose has commas, so there they must be numbered too.
    """
    rows = [line.split(separator) for line in lines]
    if len(lines) < 2 or columns < 2 or any(len(row) != columns or not row[0] for row in rows):
        return False
    return separator == "\t" or all(row[0].isdecimal() for row in rows)


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > RECORD_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        yield line


def _row(where: str, header: list[str], cells: list[str]) -> dict[str, Any] | BadRecord:
    if len(cells) < len(header) or any(cells[len(header) :]):
        return BadRecord(
            f"{where} has {len(cells)} cells, and the header has {len(header)}. "
            "Put quotes around text that holds the separator or a line break.",
            "not valid CSV",
        )
    return {name: _cell(where, name, cell) for name, cell in zip(header, cells, strict=False)}


def _cell(where: str, name: str, text: str) -> Any:
    """A cell's value: messages if it holds them as JSON or as a Python list, and else its text."""
    if text.startswith(("[", "{")) and re.search("role|from", text, re.IGNORECASE):
        with suppress(ValueError):
            value = parse(text)
            is_object = is_chat([value]) or (name in ("request", "body") and has_shape(value, None))
            return value if is_chat(value) or (is_object and name != "text") else text
    if _LIKE_MESSAGES.match(text) and text.rstrip().endswith("]"):
        return BadRecord(
            f"{where}: {name!r} looks like a list of messages, but is neither JSON nor a Python "
            "list. Write it as JSON."
        )
    return text


def parquet_rows(path: Path, column: str | None, notes: list[str]) -> Rows:
    try:
        with ExitStack() as stack:
            source: Any = path
            if path.suffix.lower() in COMPRESSED:  # Parquet is read from its end
                source = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stack.enter_context(open_bytes(path)), source)
            file = stack.enter_context(
                pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            )
            read, absent = _columns(path, file.schema_arrow, column, notes)
            schema = pa.schema([_without_times(file.schema_arrow.field(name)) for name in read])
            batches = (batch.cast(schema) for batch in file.iter_batches(64, columns=read))
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield _unpadded(f"{path}, row {number}", absent | row)
    except (*DAMAGE, ValueError, OverflowError, pa.ArrowException) as error:
        raise SmoothError(f"{path} is not a whole Parquet file ({error}).") from None


def _columns(
    origin: Path | str, schema: pa.Schema, column: str | None, notes: list[str]
) -> tuple[list[str], dict[str, Any]]:
    """The columns to decode, and what stands in a row for some of the others."""
    read = [name for name in schema.names if is_read(name, column)]
    if not read:
        advice = f"and data.column is {column!r}" if column else "so name one in data.column"
        raise SmoothError(f"{origin} has the columns {schema.names[:20]}, {advice}.")
    others = [field for field in schema if field.name not in read]
    if texts := [f.name for f in others if "string" in str(f.type) or is_media(f.name)]:
        more = f" and {len(texts) - 10:,} more" if len(texts) > 10 else ""
        notes.append(f"These columns of {origin} are not read: {texts[:10]}{more}.")
    # An error lists a row's keys, so it needs the names of the columns that may hold its text.
    absent: dict[str, Any] = dict.fromkeys(texts[:10])
    return read, absent | {name: UNDECODED for name in texts if is_media(name)}


def _without_times(field: pa.Field) -> pa.Field:
    """The field with each timestamp in it as a number, since Python's have no nanoseconds."""
    kind = field.type
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct(map(_without_times, kind)))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return field.with_type(pa.large_list(_without_times(kind.value_field)))
    return field.with_type(pa.int64()) if pa.types.is_timestamp(kind) else field


def _unpadded(where: str, row: dict[str, Any]) -> tuple[str, Any]:
    """A row without the nulls that Arrow adds, to give each object the keys of all the others."""

    def is_nested(value: Any) -> bool:
        return isinstance(value[0] if isinstance(value, list) and value else value, dict)

    try:
        return where, {k: without_nulls(where, v) if is_nested(v) else v for k, v in row.items()}
    except BadRecord as error:
        return where, error


def dataset_rows(name: str, data: Data, seed: int, notes: list[str]) -> Rows:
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
            rows = datasets.load_from_disk(name)[data.split]
        else:
            rows = datasets.load_dataset(name, data.subset, split=data.split, streaming=True)
            if rows.num_shards > 1:
                rows = rows.shuffle(seed=seed, buffer_size=1)  # the order of its files
        absent: dict[str, Any] = {}
        if rows.features:
            read, absent = _columns(name, rows.features.arrow_schema, data.column, notes)
            rows = rows.select_columns(read)
        for number, row in enumerate(rows, 1):
            if number > DATASET_RECORDS and isinstance(rows, datasets.IterableDataset):
                notes.append(
                    f"Only {DATASET_RECORDS:,} records of {name} are read and sampled from."
                )
                return
            yield _unpadded(f"{name}, row {number}", absent | row)
    except SmoothError:
        raise
    except Exception as error:  # its loaders raise their own errors, and their transport's
        cause = str(error).strip().partition("\n")[0][:300]
        raise SmoothError(
            f"{name} is no file, and cannot be read as a Hugging Face dataset "
            f"({type(error).__name__}: {cause}). Check it, data.subset and data.split."
        ) from None
