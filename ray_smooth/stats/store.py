"""The stats/ folder: a manifest and one Parquet row for each tap. See docs/formats.md."""

import os
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_smooth.errors import SmoothError
from ray_smooth.stats.table import Stats, TapStats
from ray_smooth.storage import FORMAT_VERSION, atomic, read_record, write_record

MANIFEST = "manifest.json"
_CHANNELS = "channels.parquet"
_COUNTS = ("tokens", "sequences")
_VECTORS = tuple(field.name for field in fields(TapStats) if field.name not in _COUNTS)


def load_stats(path: str | os.PathLike[str]) -> Stats:
    """Read the statistics of a run, given its output folder or its stats/ folder."""
    folder = stats_folder(Path(path))
    read_manifest(folder)
    return read_channels(folder)


def stats_folder(path: Path) -> Path:
    for folder in (path, path / "stats"):
        if (folder / MANIFEST).is_file():
            return folder
    raise SmoothError(f"{path} holds no finished statistics. Give the stats/ folder of a run.")


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_record(folder / MANIFEST)
    for key in (
        "inputs",
        "weights",
        "engine",
        "tokens",
        "taps",
        "ranks",
        "row_chunks",
        "expert_rows",
    ):
        if key not in manifest:
            raise SmoothError(f"{folder / MANIFEST} is damaged: it lacks {key}.")
    return manifest


def save_stats(folder: Path, stats: Stats, manifest: dict[str, Any]) -> None:
    columns = {"tap": pa.array(list(stats))}
    for name in _COUNTS:
        columns[name] = pa.array([getattr(tap, name) for tap in stats.values()], pa.int64())
    for name in _VECTORS:
        columns[name] = pa.array(
            [getattr(tap, name) for tap in stats.values()], pa.list_(pa.float32())
        )
    table = pa.table(columns, metadata={"format_version": str(FORMAT_VERSION)})
    with atomic(folder / _CHANNELS) as temporary:
        pq.write_table(
            table, temporary, row_group_size=256, use_dictionary=False, write_page_checksum=True
        )
    write_record(folder / MANIFEST, manifest)  # last, so that it marks the folder as whole


def read_channels(folder: Path, taps: Collection[str] | None = None) -> Stats:
    """All taps, or only the row groups that hold the named ones."""
    path = folder / _CHANNELS
    found = {}
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            for group in range(file.num_row_groups):
                names = file.read_row_group(group, ["tap"])["tap"].to_pylist()
                rows = [row for row, name in enumerate(names) if taps is None or name in taps]
                table = file.read_row_group(group) if rows else None
                for row in rows:
                    found[names[row]] = _tap_stats(table, row)
    except (OSError, KeyError, pa.ArrowException) as error:
        raise SmoothError(f"{path} is damaged ({error}). Calibrate again.") from None
    return Stats(found)


def _tap_stats(table: pa.Table, row: int) -> TapStats:
    values: dict[str, Any] = {name: table[name][row].as_py() for name in _COUNTS}
    values |= {name: np.array(table[name][row].values) for name in _VECTORS}
    return TapStats(**values)
