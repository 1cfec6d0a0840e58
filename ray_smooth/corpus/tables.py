"""Streams the rows of Parquet files and of Hugging Face datasets, each with its place."""

import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ray_smooth.corpus.fields import BadRecord, Rows, without_nulls
from ray_smooth.corpus.media import UNDECODED, kind_of
from ray_smooth.corpus.messages import PICTURES
from ray_smooth.corpus.records import is_read
from ray_smooth.errors import SmoothError
from ray_smooth.settings.schema import Data
from ray_smooth.utils.notes import note
from ray_smooth.utils.text import COMPRESSED, DAMAGE, open_bytes

DATASET_RECORDS = 200_000  # of a streamed dataset, which may be terabytes long


def parquet_rows(path: Path, column: str | None, pictures: bool) -> Rows:
    try:
        with ExitStack() as stack:
            source: Any = path
            if path.suffix.lower() in COMPRESSED:  # Parquet is read from its end
                source = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stack.enter_context(open_bytes(path)), source)
            file = stack.enter_context(
                pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            )
            read, absent = _columns(path, file.schema_arrow, column, pictures)
            schema = pa.schema([_without_times(file.schema_arrow.field(name)) for name in read])
            batches = (batch.cast(schema) for batch in file.iter_batches(64, columns=read))
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield _unpadded(f"{path}, row {number}", absent | row)
    except (*DAMAGE, ValueError, OverflowError, pa.ArrowException) as error:
        raise SmoothError(f"{path} is not a whole Parquet file ({error}).") from None


def _columns(
    origin: Path | str, schema: pa.Schema, column: str | None, pictures: bool
) -> tuple[list[str], dict[str, Any]]:
    """The columns to decode, and what stands in a row for some of the others."""
    read = [name for name in schema.names if is_read(name, column)]
    if not read:
        advice = f"and data.column is {column!r}" if column else "so name one in data.column"
        raise SmoothError(f"{origin} has the columns {schema.names[:20]}, {advice}.")
    read += [name for name in schema.names if pictures and kind_of(name) == PICTURES]
    others = [field for field in schema if field.name not in read]
    if texts := [f.name for f in others if "string" in str(f.type) or kind_of(f.name)]:
        more = f" and {len(texts) - 10:,} more" if len(texts) > 10 else ""
        note(f"These columns of {origin} are not read: {texts[:10]}{more}.")
    # An error lists a row's keys, so it needs the names of the columns that may hold its text.
    absent: dict[str, Any] = dict.fromkeys(texts[:10])
    return read, absent | {name: UNDECODED for name in texts if kind_of(name)}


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


def dataset_rows(name: str, data: Data, seed: int, pictures: bool) -> Rows:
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
            read, absent = _columns(name, rows.features.arrow_schema, data.column, pictures)
            rows = rows.select_columns(read)
        values = rows
        if pictures:  # in any other format, it would fetch and decode each of them
            values = (
                row for some in rows.with_format("arrow").iter(64) for row in some.to_pylist()
            )
        for number, row in enumerate(values, 1):
            if number > DATASET_RECORDS and isinstance(rows, datasets.IterableDataset):
                note(f"Only {DATASET_RECORDS:,} records of {name} are read and sampled from.")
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
