"""The versions of the stored formats. No other file reads one, or knows what an older one held.

docs/formats.md describes today's formats, and tests/stored/ has a run in each earlier one.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray_smooth.errors import SmoothError

MARK = "format_version"  # every file of our own formats has this key
FORMAT_VERSION = 3  # of the JSON records
DATA_METADATA = {MARK: "1"}  # of the Parquet and safetensors files, and of an upload's ledger


class NewerFormat(SmoothError):
    """A later release wrote this file, so it must not be taken for a damaged one."""


def upgrade(path: Path, stored: Mapping[str, Any]) -> dict[str, Any]:
    """A record of any format as today's. What its format never held is None, for unknown."""
    version = _version(stored, path, FORMAT_VERSION)
    record = {key: value for key, value in stored.items() if key != MARK}
    if version < 2:
        built_from = dict.fromkeys(("statistics", "taps", "scales", "modules"))
        record |= {"files": None, "built_from": built_from}
        if isinstance(inputs := record.get("inputs"), dict) and "model" in inputs:
            record["inputs"] = inputs | {"weights": None}
    if version < 3 and isinstance(objects := record.get("objects"), dict):
        # An upload noted an object without a stamp before it sent it.
        record["objects"] = {name: stamp for name, stamp in objects.items() if stamp}
        record["unconfirmed"] = [name for name, stamp in objects.items() if not stamp]
    return record


def needs_checksum(stored: Mapping[str, Any]) -> bool:
    return bool(stored[MARK] != 1)


def upgrade_text(row: dict[str, Any]) -> dict[str, Any]:
    """A row of text.parquet. Before format 3, it had only the tokens."""
    return {"where": "", "left_out": (), "pictures": None} | row


def first_sweep_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs after which a sweep of format 1 named the folder of its statistics."""
    return {name: value for name, value in inputs.items() if name != "weights"}


def check_data(metadata: Mapping[str, Any], path: Path | str) -> None:
    """Raise unless this release can read a file that has this metadata."""
    _version(metadata, path, int(DATA_METADATA[MARK]))


def _version(stored: Mapping[str, Any], path: Path | str, newest: int) -> int:
    version = str(stored.get(MARK))
    if not version.isdecimal() or not int(version):
        raise SmoothError(f"{path} was not written by ray-smooth: it has no format version.")
    if int(version) > newest:
        raise NewerFormat(
            f"{path} has format version {version}, and this release reads up to version "
            f"{newest}. Upgrade ray-smooth."
        )
    return int(version)
