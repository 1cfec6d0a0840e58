"""A published checkpoint: how much of it still stands, and its replacement."""

import json
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.small_files import cleaned
from ray_smooth.checkpoint.source import Source
from ray_smooth.errors import SmoothError
from ray_smooth.run.folders import ResultFolder, is_document
from ray_smooth.run.saved import Origin, Saved
from ray_smooth.utils.files import changed_files, describe_bytes, list_files
from ray_smooth.utils.records import Listing, Record, StageRecord, saved_record
from ray_smooth.utils.text import read_json

GateErrors = dict[str, dict[str, float]]  # by layer, and then by compared output


class CheckpointRecord(StageRecord):
    layers: GateErrors
    whole_model: Record | None = None  # the `CheckResult`, if it has had that check


def list_copies(source: Source) -> Listing:
    """The source's small files, as a result will hold them."""
    names = source.small_files()
    changed = {name: data for name in names if (data := cleaned(source.folder / name))}
    listing = list_files(source.folder, set(names) - changed.keys())
    return listing | {name: describe_bytes(data) for name, data in changed.items()}


class SavedCheckpoint(Saved[CheckpointRecord]):
    """A checkpoint is fresh if its shards are. Its small files are cheap to write again.

    It should hold the `shards`, the `copies` of the source's files, and the `generated` ones.
    """

    def __init__(
        self,
        result: ResultFolder,
        origin: Callable[[], Origin],
        shards: Collection[str],
        copies: Listing,
        generated: Collection[str],
    ) -> None:
        super().__init__(result.record, CheckpointRecord, origin)
        self.result, self.shards, self._generated = result, shards, generated
        self.copies = {name: entry for name, entry in copies.items() if name not in generated}

    def is_whole(self) -> bool:
        """Whether it is, in every file, what this run would publish."""
        return self.status() == "fresh" and self._has_small_files

    @cached_property
    def record(self) -> CheckpointRecord | None:
        return saved_record(self.path, CheckpointRecord) if self.result.folder.exists() else None

    @cached_property
    def is_intact(self) -> bool:
        assert self.record
        if (listing := self.record.files) is None:  # no digests to carry over: all stands, or none
            return self._opens() and self._has_small_files
        shards = {name: listing[name] for name in self.shards if name in listing}
        return len(shards) == len(self.shards) and not changed_files(self.result.folder, shards)

    @cached_property
    def _has_small_files(self) -> bool:
        """Whether they are as written, and as the source has them now."""
        assert self.record
        listing, folder = self.record.files or self.copies, self.result.folder
        small = {name: entry for name, entry in listing.items() if name not in self.shards}
        if {n: entry for n, entry in small.items() if n not in self._generated} != self.copies:
            return False
        changed = changed_files(folder, small)
        return all(is_document(name) and (folder / name).exists() for name in changed)

    @property
    def names(self) -> list[str]:
        """The files that ray-smooth wrote, without any that the user has added."""
        assert self.record
        generated = (name for name in self._generated if (self.result.folder / name).exists())
        return sorted(self.record.files or {*self.shards, *self.copies, *generated})

    def publish(
        self, source: Source, staged: Path, new: Record | None, config: Mapping[str, Any] | None
    ) -> None:
        """Add the small files to `staged`, and move it into place.

        `new` is what the record is to say of the shards in `staged`. Without it, the published
        shards stay. With a `config`, that and the index are written anew, and not copied.
        """
        if new:
            record = self.header() | new
        else:
            assert self.record
            record = self.record.model_dump(exclude_unset=True)
        shards = {name: record["files"][name] for name in self.shards}
        staged.mkdir(exist_ok=True)
        for name in _files_in(staged) - shards.keys():  # from an interrupted run
            (staged / name).unlink()
        writer.copy_files(source.folder, staged, list(self.copies))
        for name in changed_files(staged, self.copies):
            (staged / "config.json").unlink(missing_ok=True)
            raise source_changed(source.folder / name)
        if config:
            writer.write_index(
                Shards.of_files(staged if new else self.result.folder, shards), staged
            )
            (staged / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        files = list_files(staged, _files_in(staged) - shards.keys()) | shards
        record = record | {"files": files, "left_out": source.left_out()}
        self.result.publish(staged, record, () if new else shards)
        self.look_again()

    def _opens(self) -> bool:
        try:
            read_json(self.result.folder / "config.json")
            Shards.of_files(self.result.folder, self.shards)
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
