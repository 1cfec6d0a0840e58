"""A published checkpoint: how much of it still stands, and its replacement."""

import json
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.shards import Shards, read_header
from ray_smooth.checkpoint.small_files import cleaned
from ray_smooth.checkpoint.source import Source
from ray_smooth.errors import SmoothError
from ray_smooth.run.folders import ResultFolder, is_document
from ray_smooth.utils.files import Listing, changed_files, describe_bytes, list_files
from ray_smooth.utils.records import Record, saved_record
from ray_smooth.utils.text import read_json

_RECORD_KEYS = {"inputs": dict, "layers": dict}


def list_copies(source: Source) -> Listing:
    """The source's small files, as a result will hold them."""
    names = source.small_files()
    changed = {name: data for name in names if (data := cleaned(source.folder / name))}
    listing = list_files(source.folder, set(names) - changed.keys())
    return listing | {name: describe_bytes(data) for name, data in changed.items()}


class SavedCheckpoint:
    """The files of a checkpoint that a run writes, compared with its record and with the source.

    It should hold the `shards`, the `copies` of the source's files, and the `generated` ones.
    """

    def __init__(
        self,
        result: ResultFolder,
        shards: Collection[str],
        copies: Listing,
        generated: Collection[str],
    ) -> None:
        self.result, self.shards, self._generated = result, shards, generated
        self.copies = {name: entry for name, entry in copies.items() if name not in generated}

    @cached_property
    def record(self) -> Record | None:
        """None if there is no checkpoint, or if its record is damaged."""
        exists = self.result.folder.exists()
        return saved_record(self.result.record, _RECORD_KEYS) if exists else None

    @property
    def is_format_1(self) -> bool:
        return self.record is not None and self.record["format_version"] == 1

    @cached_property
    def has_shards(self) -> bool:
        if self.record is None:
            return False
        if self.is_format_1:  # it has no digests to carry over, so it stands whole or not at all
            return self._opens() and self.has_small_files
        listing = self.record["files"]
        shards = {name: listing[name] for name in self.shards if name in listing}
        return len(shards) == len(self.shards) and not changed_files(self.result.folder, shards)

    @cached_property
    def has_small_files(self) -> bool:
        """Whether they are as written, and as the source has them now."""
        if self.record is None:
            return False
        listing = self.record.get("files", self.copies)
        small = {name: entry for name, entry in listing.items() if name not in self.shards}
        if {n: entry for n, entry in small.items() if n not in self._generated} != self.copies:
            return False
        folder = self.result.folder
        changed = changed_files(folder, small)
        return all(is_document(name) and (folder / name).exists() for name in changed)

    @property
    def names(self) -> list[str]:
        """The files that ray-smooth wrote, without any that the user has added."""
        assert self.record
        generated = (name for name in self._generated if (self.result.folder / name).exists())
        return sorted(self.record.get("files") or {*self.shards, *self.copies, *generated})

    def publish(
        self,
        source: Source,
        staged: Path,
        record: Record,
        config: Mapping[str, Any] | None,
        keeps_shards: bool,
    ) -> list[str]:
        """Add the small files to `staged`, and move it into place. Returns notes for the user.

        The shards are those that `record` lists: in `staged`, or already published. With a
        `config`, that and the index are written anew, and not copied.
        """
        shards = {name: record["files"][name] for name in self.shards}
        staged.mkdir(exist_ok=True)
        for name in _files_in(staged) - shards.keys():  # from an interrupted run
            (staged / name).unlink()
        writer.copy_files(source.folder, staged, list(self.copies))
        for name in changed_files(staged, self.copies):
            (staged / "config.json").unlink(missing_ok=True)
            raise source_changed(source.folder / name)
        if config:
            folder = self.result.folder if keeps_shards else staged
            entries = {
                n: entry for file in shards for n, entry in read_header(folder / file).items()
            }
            writer.write_index(Shards(staged, entries))
            (staged / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        files = list_files(staged, _files_in(staged) - shards.keys()) | shards
        record = record | {"files": files, "left_out": source.left_out()}
        return self.result.publish(staged, record, shards if keeps_shards else ())

    def _opens(self) -> bool:
        try:
            read_json(self.result.folder / "config.json")
            for name in self.shards:
                read_header(self.result.folder / name)
        except SmoothError:
            return False
        return True


def source_changed(path: Path) -> SmoothError:
    return SmoothError(
        f"{path} changed while the job ran, so the result would not be the one that was checked. "
        "Run the same command again."
    )


def _files_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
