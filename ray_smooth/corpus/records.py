"""Reads JSON Lines, keeping a seeded sample of the records."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ray_smooth.errors import SmoothError
from ray_smooth.text import open_text

_SHAPE = 'Write one object on each line, as {"text": "..."}.'


@dataclass(frozen=True)
class Record:
    text: str
    target: str | None = None


def is_json_lines(path: Path) -> bool:
    """By its name, or else by its first line."""
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return True
    with open_text(path) as file:
        first = file.read(1 << 20).lstrip().partition("\n")[0]
    try:
        return isinstance(json.loads(first), dict)
    except (ValueError, RecursionError):
        return False


def sample_records(path: Path, count: int, seed: int) -> tuple[list[Record], int]:
    """Up to `count` records from all over the file, in order, and how many records were empty."""
    chance = random.Random(seed)
    kept: list[tuple[int, Record]] = []
    seen = empty = 0
    for record in _records(path):
        if not record.text.strip() or (record.target is not None and not record.target.strip()):
            empty += 1
            continue
        if len(kept) < count:
            kept.append((seen, record))
        elif (slot := chance.randrange(seen + 1)) < count:
            kept[slot] = (seen, record)
        seen += 1
    return [record for _, record in sorted(kept, key=lambda item: item[0])], empty


def _records(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield _record(line, f"{path}, line {number}")


def _record(line: str, where: str) -> Record:
    try:
        content = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise SmoothError(
            f"{where} is not JSON ({getattr(error, 'msg', error)}). {_SHAPE}"
        ) from None
    if not isinstance(content, dict):
        raise SmoothError(f"{where} holds a {type(content).__name__}. {_SHAPE}")
    fields = {key.strip().lower(): value for key, value in content.items()}
    # Many data sets give "text" beside a "source" that only names its origin.
    keys = ["text"] if "text" in fields else ["source", "target"]
    if not all(key in fields for key in keys):
        raise SmoothError(
            f'{where} has the keys {list(content)}. It needs "text", or "source" and "target".'
        )
    for key in keys:
        if sum(name.strip().lower() == key for name in content) > 1:
            raise SmoothError(f'{where} spells "{key}" in two ways. Keep one.')
        if not isinstance(fields[key], str):
            raise SmoothError(
                f'{where}: "{key}" must be a string, not {json.dumps(fields[key])[:40]}.'
            )
        try:
            fields[key].encode()
        except UnicodeEncodeError:
            raise SmoothError(f'{where}: "{key}" holds half of a surrogate pair.') from None
    return Record(*(fields[key] for key in keys))
