"""Finds the files behind a path, a folder or a glob, and the format of each."""

import glob
import re
from pathlib import Path
from typing import Literal

from ray_smooth.corpus.csv_table import find_separator
from ray_smooth.corpus.records import is_known
from ray_smooth.errors import SmoothError
from ray_smooth.utils.notes import note
from ray_smooth.utils.text import COMPRESSED, open_text

Format = Literal["json", "csv", "parquet", "text"]

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_UNREAD = (".zip", ".tar", ".tgz", ".7z", ".arrow", ".xlsx", ".xls", ".pdf", ".docx")
# What a data set's folder holds beside its data.
_METADATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)(\..*)?", re.IGNORECASE)


def dataset_name(given: str) -> str | None:
    """The Hugging Face dataset that `given` names, if it names no files."""
    if given.startswith("hf:"):
        return given.removeprefix("hf:").removeprefix("//datasets/")
    path = Path(given).expanduser()
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return str(path)
    like_a_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", given) and not path.parent.exists()
    like_a_file = _suffix(path) in (*_FORMATS, *_UNREAD, ".txt")
    return given if like_a_name and not like_a_file else None


def find_files(key: str, given: str, column: str | None) -> dict[Path, Format]:
    """The files in the order of their names. Those that are left out get a note."""
    path = Path(given).expanduser()
    if path.is_file():
        return {path: _format(path, column)}
    if path.exists() and not path.is_dir():
        raise SmoothError(f"{key}={given} is read more than once, so it must be a regular file.")
    pattern = f"{glob.escape(str(path))}/**/*" if path.is_dir() else str(path)
    found = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    found = [file for file in found if not file.is_dir()]
    if not found:
        raise SmoothError(f"{key}={given}: there is no such file, or the folder is empty.")
    files = {f: _format(f, column) for f in found if not _METADATA.fullmatch(f.name)}
    if not files:
        raise SmoothError(f"{key}={given} holds only {found[0].name} and its like, and no data.")
    texts = [file for file, kind in files.items() if kind == "text"]
    if 0 < len(texts) < len(files):
        records = next(file for file in files if file not in texts)
        raise SmoothError(
            f"{key}={given} mixes plain text, such as {texts[0]}, with records, such as {records}. "
            "Name one kind with a glob."
        )
    if names := [file.name for file in found if file not in files]:
        note(f"Left out of {given}: {', '.join(names)}.")
    return files


def _suffix(path: Path) -> str:
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix


def _format(path: Path, column: str | None) -> Format:
    """By its name, or else by its start."""
    if _suffix(path) in _UNREAD:
        raise SmoothError(f"{path}: unpack it, or save it as JSON Lines, Parquet, CSV or text.")
    if _suffix(path) in _FORMATS:
        return _FORMATS[_suffix(path)]
    with open_text(path, lenient=True) as file:
        start = file.read(1 << 16)
    if re.match(r'\s*\[?\s*\{\s*"', start):
        return "json"
    header = start.strip().partition("\n")[0]
    if find_separator(header, ",", lambda name: is_known(name, column)):
        if column:
            return "csv"
        note(f"{path} is read as plain text. If it is a table, set data.column.")
    elif column:
        note(f"{path} is read as plain text, since its first line names no {column!r}.")
    return "text"
