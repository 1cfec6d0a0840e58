"""Puts a result's folder in place at once, and keeps the user's files that the earlier one held."""

import filecmp
import itertools
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ray_smooth.checkpoint.small_files import is_licence
from ray_smooth.run.ownership import CARD, is_unedited
from ray_smooth.utils.files import is_unchanged, matches
from ray_smooth.utils.notes import note
from ray_smooth.utils.records import StageRecord, read_record, saved_record, write_record

SET_ASIDE = "set-aside"

_DOCUMENTS = ("*.md", "README*", ".git*")
_LOADED = ("*.json", "*.jinja", "*.py", "*.model", "merges.txt", "vocab.txt")  # by some loader


def is_document(name: str) -> bool:
    """Whether no loader reads a file, so that the user's edit of it can stay."""
    return is_licence(name) or matches(name, _DOCUMENTS)


@dataclass(frozen=True)
class ResultFolder:
    """A folder that appears whole, and the record of what it holds and was made from."""

    folder: Path
    record: Path
    computed: tuple[str, ...]  # patterns of the large files, which are ours even when damaged
    usual: tuple[str, ...] = ()  # those of them that are ours even if no record lists them

    def publish(
        self, staged: Path, record: Mapping[str, Any] | None = None, reuse: Collection[str] = ()
    ) -> None:
        """Replace the folder with `staged` and its own `reuse` files.

        The earlier result goes only once its replacement is in place.
        """
        earlier = self._earlier
        if self.folder.is_symlink():
            self.folder.unlink()
        if self.folder.exists():
            stay, aside = self._sort(staged, reuse)
            place = self._free_place()
            moves = {name: f"{self.folder.name}/{name}" for name in (*stay, *reuse)}
            moves |= {name: f"{place}/{name}" for name in aside}
            write_record(earlier / "moves.json", {"moves": moves})
            shutil.copyfile(self.record, earlier / self.record.name)
            self.folder.rename(earlier / self.folder.name)
            if stay:
                note(f"Your own files stay in {self.folder}: {', '.join(stay)}.")
            if aside:
                note(
                    f"These files of {self.folder} were not as ray-smooth writes them, and are now "
                    f"in {self.folder.parent / place}: {', '.join(aside)}."
                )
        if record is not None:
            write_record(self.record, record)
        staged.rename(self.folder)
        self.recover()

    def recover(self) -> None:
        """Finish or undo a `publish` that was cut short."""
        folder, record = (self._earlier / path.name for path in (self.folder, self.record))
        moves = self._earlier / "moves.json"
        if folder.exists() and not self.folder.exists():
            if self.record.parent != self.folder:
                shutil.copyfile(record, self.record)
            folder.rename(self.folder)
        elif folder.exists() and moves.exists():
            for name, target in read_record(moves)["moves"].items():
                if os.path.lexists(folder / name):
                    (self.folder.parent / target).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).replace(self.folder.parent / target)
        if self._earlier.exists():
            shutil.rmtree(self._earlier)

    def _sort(self, staged: Path, reuse: Collection[str]) -> tuple[list[str], list[str]]:
        """The entries that may be the user's: those that can stay, and those that cannot."""
        record = saved_record(self.record, StageRecord)
        listing = record.files if record else None
        new = [path.relative_to(staged).as_posix() for path in staged.rglob("*")]
        parents = {
            str(parent)
            for name in (*new, *(listing or self.computed))
            for parent in PurePosixPath(name).parents
        }
        stay: list[str] = []
        aside: list[str] = []
        for path in self._entries(self.folder, parents):
            name = path.relative_to(self.folder).as_posix()
            # Without a listing, any file may be ours.
            listed = listing is None or name in listing
            ours = listed if listing else name in new or matches(name, self.usual)
            if name in reuse or path == self.record or (ours and matches(name, self.computed)):
                continue
            if name == CARD and is_unedited(path):  # the new result gets its own
                continue
            if listing and name in listing and is_unchanged(path, listing[name]):
                continue
            if name in new and filecmp.cmp(path, staged / name, shallow=False):
                continue
            in_the_way = name in new or (listed and matches(name, _LOADED))
            (aside if in_the_way and not is_document(name) else stay).append(name)
        return stay, aside

    def _entries(self, folder: Path, parents: Collection[str]) -> Iterator[Path]:
        """The folder's files. A subfolder that holds none of ours counts as one."""
        for path in sorted(folder.iterdir()):
            if path.is_dir() and path.relative_to(self.folder).as_posix() in parents:
                yield from self._entries(path, parents)
            else:
                yield path

    def _free_place(self) -> str:
        places = (f"{SET_ASIDE}/{self.folder.name}-{number}" for number in itertools.count(1))
        return next(place for place in places if not (self.folder.parent / place).exists())

    @property
    def _earlier(self) -> Path:
        return self.folder.with_name(f".replaced-{self.folder.name}")
