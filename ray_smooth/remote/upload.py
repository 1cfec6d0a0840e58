"""Copies a run's published results to a URL, such that half an upload never loads."""

import uuid
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from ray_smooth.checkpoint.small_files import is_loaded
from ray_smooth.checkpoint.source import is_weights
from ray_smooth.errors import SmoothError
from ray_smooth.remote.destination import CHECKPOINTS, Destination, Ledger, fingerprint
from ray_smooth.remote.store import Content, Stored, in_parallel, size_of
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.ownership import CARD
from ray_smooth.utils.progress import Progress
from ray_smooth.utils.records import digest, saved_record, write_record

_LAST = "config.json"  # no loader takes a folder that lacks it


class _Sent(BaseModel):
    objects: dict[str, list[int]]  # by name: the file's size and time, and then its object's
    sender: str | None = None
    unconfirmed: list[str] = []  # objects that may have arrived


class Upload:
    """It replaces and deletes only objects that an upload of ours has recorded.

    The ledger at the URL says which those are, and which output folder sent them. A record in the
    output folder also has each file's size and time, so that none goes twice.
    """

    def __init__(self, destination: Destination, output: Output, job: Job) -> None:
        """Raises if the URL cannot be listed, or holds objects that are in the way."""
        self._destination, self._store = destination, destination.store
        self._overwrite = job.settings.overwrite
        self._record = output.uploads / f"{digest(self._store.url)}.json"
        saved = saved_record(self._record, _Sent) or _Sent(objects={})
        self._sent, self._unconfirmed = saved.objects, saved.unconfirmed
        self._sender = saved.sender or uuid.uuid4().hex
        small = job.source.small_files()
        self._look(
            [f"{folder}/{name}" for folder in CHECKPOINTS for name in small] + [f"quantized/{CARD}"]
        )

    def send(self, checkpoints: Mapping[Path, Collection[str]], pages: Mapping[str, bytes]) -> None:
        """Send these files of each checkpoint's folder, and then the pages."""
        files = {f"{f.name}/{name}": f / name for f, names in checkpoints.items() for name in names}
        contents: dict[str, Content] = {**files, **pages}
        there, ledger = self._look(contents)
        changed = {
            n for n in contents if n in pages or not self._is_sent(n, files[n], there.get(n))
        }
        # A loader would take an earlier result's weights or settings beside the new ones.
        replaced = tuple(f"{folder.name}/" for folder in checkpoints)
        unsent = ledger.objects.keys() - contents.keys()
        stale = {name for name in unsent if name.startswith(replaced) or name not in self._sent}
        lasts = {f"{name.partition('/')[0]}/{_LAST}" for name in changed | stale} & files.keys()
        changed |= lasts
        ledger.pending = {name: fingerprint(contents[name]) for name in changed}
        self._save()
        self._destination.write_ledger(ledger)
        total = sum(size_of(contents[name]) for name in changed)
        with Progress("upload", total, "B", 0, lambda *_: None) as bar:
            for name in sorted(lasts | stale, key=lambda name: not name.endswith(f"/{_LAST}")):
                if self._holds_ours(name, ledger):
                    self._store.delete(name)
                ledger.objects.pop(name, None)
                self._sent.pop(name, None)
            for folder in checkpoints:
                own = {name for name in changed if name.startswith(f"{folder.name}/")}
                for names in (own - lasts, own & lasts):
                    self._write({name: contents[name] for name in sorted(names)}, ledger, bar)
            self._write(pages, ledger, bar)
        ledger.pending = {}
        self._require_undisturbed(ledger)
        self._destination.write_ledger(ledger)

    def _look(self, names: Collection[str]) -> tuple[dict[str, Stored], Ledger]:
        """The objects at the URL, and a ledger of those that may be replaced.

        Raises if any other has one of these names, or would be loaded with the result.
        """
        there, ledger = self._destination.results(), self._destination.ledger()
        sent = {name: Stored(*entry[2:]) for name, entry in self._sent.items()}
        sent |= {name: there[name] for name in self._unconfirmed if name in there}
        ledger = ledger or Ledger(sender=self._sender)
        if ledger.sender == self._sender:  # a kill leaves the folder's record ahead of the ledger
            ledger.objects |= sent
        is_recorded = partial(self._destination.is_recorded, ledger=ledger)
        ours = {name: stored for name, stored in there.items() if is_recorded(name, stored)}
        for name in sorted(there.keys() - ours.keys()):
            if name in names or _is_in_the_way(name):
                raise self._foreign(name)
        is_first = ledger.sender != self._sender or not (ledger.objects or ledger.pending)
        if is_first and not self._overwrite and (taken := sorted([*there, *ledger.pending])):
            raise SmoothError(
                f"upload_to={self._store.url} already holds {taken[0]}, which this output_dir did "
                "not put there. Choose another URL, or set overwrite=true."
            )
        if ledger.sender != self._sender:
            self._sent = {}
        return there, Ledger(sender=self._sender, objects=ours)

    def _write(self, contents: Mapping[str, Content], ledger: Ledger, bar: Progress) -> None:
        def write(name: str) -> Stored:
            self._holds_ours(name, ledger)
            return self._store.write(name, contents[name])

        def done(name: str, stored: Stored) -> None:
            ledger.objects[name], content = stored, contents[name]
            if isinstance(content, Path):
                self._sent[name] = [*_stamp(content), stored.size, stored.time_ns]
                self._save()
            bar.advance(stored.size)

        if contents:
            self._require_undisturbed(ledger)
            in_parallel(write, list(contents), done)

    def _require_undisturbed(self, ledger: Ledger) -> None:
        """Raise if someone else has written to the URL since this upload began."""
        if (now := self._destination.ledger()) is None or now.sender != self._sender:
            raise SmoothError(
                f"Another job has begun to upload to {self._store.url}, so this one has stopped. "
                "Choose another URL, and the same command only uploads."
            )
        there = self._destination.results()
        for name, stored in sorted(there.items()):
            if stored != ledger.objects.get(name) and (
                name in ledger.objects or _is_in_the_way(name)
            ):
                raise self._foreign(name)
        if gone := sorted(ledger.objects.keys() - there.keys()):
            raise SmoothError(
                f"{self._store.url}/{gone[0]} was deleted during the upload. Run again."
            )

    def _holds_ours(self, name: str, ledger: Ledger) -> bool:
        """Look at an object once more. False if there is none. Raises if it is someone else's."""
        stored = self._store.find(name)
        if stored and stored != ledger.objects.get(name):
            raise self._foreign(name)
        return stored is not None

    def _foreign(self, name: str) -> SmoothError:
        return SmoothError(
            f"upload_to={self._store.url} already holds {name}, and ray-smooth "
            "has no record of sending it as it is now. No setting replaces it: move it, or choose "
            "another URL."
        )

    def _is_sent(self, name: str, path: Path, stored: Stored | None) -> bool:
        return bool(stored and self._sent.get(name) == [*_stamp(path), stored.size, stored.time_ns])

    def _save(self) -> None:
        record = {"inputs": {"url": self._store.url}, "sender": self._sender, "objects": self._sent}
        write_record(self._record, record)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _is_in_the_way(name: str) -> bool:
    """Whether an object has a page's name, or would be loaded as a part of a checkpoint."""
    _, inside, file = name.partition("/")
    return not inside or ("/" not in file and (is_loaded(file) or is_weights(file)))
