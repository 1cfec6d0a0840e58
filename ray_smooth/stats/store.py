"""The stats/ folder: a manifest and one Parquet row for each tap. See docs/formats.md."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_smooth.errors import SmoothError
from ray_smooth.stats.merge import Totals
from ray_smooth.stats.table import Stats, TapStats
from ray_smooth.utils.files import changed_files, list_files
from ray_smooth.utils.records import (
    Listing,
    StageRecord,
    atomic,
    load_record,
    read_record,
    write_record,
)
from ray_smooth.utils.upgrade import DATA_METADATA

MANIFEST = "manifest.json"
_CHANNELS, _ROWS = "channels.parquet", "rows/chunk-*.safetensors"
TEXT = "text.parquet"
FILES = (MANIFEST, _CHANNELS, TEXT, _ROWS, "gradients/*.safetensors")
_COUNTS = ("tokens", "sequences")
_VECTORS = tuple(field.name for field in fields(TapStats) if field.name not in _COUNTS)


class Manifest(StageRecord):
    weights: str  # the model's `sample_digest`
    engine: str
    tokens: int
    chunks: int
    taps: dict[str, int]  # each one's width
    ranks: int
    row_chunks: list[int]
    expert_rows: bool
    rows_by_layer: bool = False  # whether a chunk has a file of rows for each layer
    gradient_tokens: int = 0  # that the backward walk ran on


def load_stats(path: str | os.PathLike[str]) -> Stats:
    """Read the statistics of a run, given its output folder or its stats/ folder."""
    folder = stats_folder(Path(path))
    require_intact(folder, rows=False)
    return read_channels(folder)


def stats_folder(path: Path) -> Path:
    for folder in (path, path / "stats"):
        if (folder / MANIFEST).is_file():
            return folder
    raise SmoothError(f"{path} holds no finished statistics. Give the stats/ folder of a run.")


def read_manifest(folder: Path) -> Manifest:
    return load_record(folder / MANIFEST, Manifest)


def damaged_file(folder: Path, manifest: Manifest, rows: bool) -> Path | None:
    """A file that is not what calibration wrote. The `rows` are large, so they may be left out."""
    listing = manifest.files or {}
    checked = {name: entry for name, entry in listing.items() if rows or name in (_CHANNELS, TEXT)}
    return next((folder / name for name in changed_files(folder, checked)), None)


def require_intact(folder: Path, rows: bool) -> None:
    if path := damaged_file(folder, read_manifest(folder), rows):
        raise SmoothError(
            f"{path} is missing or damaged. Restore it, or calibrate again with overwrite=true."
        )


def save_stats(
    folder: Path, stats: Stats, manifest: dict[str, Any], rows: Listing | None = None
) -> None:
    """`rows` lists the files of rows, if their writers have done that."""
    columns = {"tap": pa.array(list(stats))}
    for name in _COUNTS:
        columns[name] = pa.array([getattr(tap, name) for tap in stats.values()], pa.int64())
    for name in _VECTORS:
        columns[name] = pa.array(
            [getattr(tap, name) for tap in stats.values()], pa.list_(pa.float32())
        )
    table = pa.table(columns, metadata=DATA_METADATA)
    with atomic(folder / _CHANNELS) as temporary:
        pq.write_table(
            table, temporary, row_group_size=256, use_dictionary=False, write_page_checksum=True
        )
    names = (path.relative_to(folder).as_posix() for path in folder.glob(_ROWS))
    files = list_files(folder, [_CHANNELS, *(path.name for path in folder.glob(TEXT))])
    files |= rows or list_files(folder, names, with_times=True)
    write_record(folder / MANIFEST, manifest | {"files": files})  # last: the folder is then whole


def add_to_manifest(folder: Path, fields: Mapping[str, Any], files: Listing) -> None:
    record = {k: one for k, one in read_record(folder / MANIFEST).items() if k != "checksum"}
    write_record(folder / MANIFEST, record | dict(fields) | {"files": record["files"] | files})


def save_totals(path: Path, totals: Totals) -> None:
    with atomic(path) as temporary, temporary.open("wb") as file:
        np.savez(file, allow_pickle=False, **totals.state())


def load_totals(path: Path, totals: Totals) -> None:
    if path.exists():
        try:
            with np.load(path) as saved:
                totals.restore(saved)
        except (KeyError, ValueError, EOFError, BadZipFile) as error:
            raise SmoothError(f"{path} is damaged ({error}). Delete it, and run again.") from None


def read_column(folder: Path, name: str) -> dict[str, Any]:
    """One column of every tap."""
    with _reading(folder) as file:
        table = file.read(["tap", name])
        values = table[name].to_pylist() if name in _COUNTS else map(_vector, table[name])
        return dict(zip(table["tap"].to_pylist(), values, strict=True))


def read_channels(folder: Path, taps: Collection[str] | None = None) -> Stats:
    """All taps, or only the row groups that hold the named ones."""
    found = {}
    with _reading(folder) as file:
        for group in range(file.num_row_groups):
            names = file.read_row_group(group, ["tap"])["tap"].to_pylist()
            rows = [row for row, name in enumerate(names) if taps is None or name in taps]
            table = file.read_row_group(group) if rows else None
            for row in rows:
                found[names[row]] = _tap_stats(table, row)
    return Stats(found)


@contextmanager
def _reading(folder: Path) -> Iterator[Any]:
    path = folder / _CHANNELS
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except (OSError, LookupError, ValueError, TypeError, pa.ArrowException) as error:
        raise SmoothError(f"{path} is damaged ({error}). Calibrate again.") from None


def _vector(cell: Any) -> np.ndarray:
    return np.array(cell.values, np.float32, ndmin=1)


def _tap_stats(table: pa.Table, row: int) -> TapStats:
    values: dict[str, Any] = {name: table[name][row].as_py() for name in _COUNTS}
    values |= {name: _vector(table[name][row]) for name in _VECTORS}
    return TapStats(**values)
