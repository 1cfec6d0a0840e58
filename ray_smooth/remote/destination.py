"""The place that `upload_to` names, and the record there of what our uploads put into it."""

import json
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from pydantic import BaseModel

from ray_smooth.errors import SmoothError
from ray_smooth.remote.store import Content, Store, Stored, opened, size_of
from ray_smooth.settings.schema import Settings
from ray_smooth.settings.urls import is_url
from ray_smooth.utils.records import bytes_digest
from ray_smooth.utils.upgrade import DATA_METADATA, check_data

CHECKPOINTS = ("model", "quantized")
LEDGER = ".ray-smooth-upload.json"

_RESULTS = (*CHECKPOINTS, "report.html", "summary.json")
_END_BYTES = 1 << 20


class Ledger(BaseModel):
    """The objects that one output folder's uploads have written, or were about to."""

    sender: str  # a random name for that folder
    objects: dict[str, Stored] = {}
    pending: dict[str, str] = {}  # the `fingerprint` of each that may have arrived since


class Destination:
    def __init__(self, settings: Settings) -> None:
        """Raises if an upload would write over the run's own folder or its model."""
        assert settings.upload_to
        self.url = settings.upload_to.rstrip("/")
        written = [_place(f"{self.url}/{name}") for name in _RESULTS]
        for key, value in {"output_dir": settings.output_dir, "model": settings.model}.items():
            if not value or (key == "model" and not is_url(value) and not _place(value).exists()):
                continue
            own = _place(value)
            places = [*written, _place(self.url)] if key == "model" else written
            if any(one.is_relative_to(own) or own.is_relative_to(one) for one in places):
                raise SmoothError(
                    f"upload_to={self.url} overlaps {key}={value}, so the upload could write over "
                    "it. Choose another URL."
                )

    @cached_property
    def store(self) -> Store:
        return Store(self.url)

    def results(self) -> dict[str, Stored]:
        """The objects that lie where an upload writes."""
        listing = self.store.list().items()
        return {name: one for name, one in listing if name.partition("/")[0] in _RESULTS}

    def ledger(self) -> Ledger | None:
        if not (stored := self.store.find(LEDGER)):
            return None
        try:
            content = json.loads(self.store.read(LEDGER, 0, stored.size))
            ledger = Ledger.model_validate(content)
        except ValueError:
            raise SmoothError(
                f"{self.url}/{LEDGER} is not the record of an upload of ray-smooth's. "
                "Choose another URL, or delete it."
            ) from None
        check_data(content, f"{self.url}/{LEDGER}")
        return ledger

    def write_ledger(self, ledger: Ledger) -> None:
        self.store.write(LEDGER, json.dumps(DATA_METADATA | ledger.model_dump(), indent=1).encode())

    def is_recorded(self, name: str, stored: Stored, ledger: Ledger) -> bool:
        """Whether an object is the one that was sent, and has not been replaced by another."""
        if ledger.objects.get(name) == stored:
            return True
        read = partial(self.store.read, name)
        return name in ledger.pending and ledger.pending[name] == _ends(stored.size, read)


def fingerprint(content: Content) -> str:
    """Tells an object that arrived just before a kill from someone else's of the same name."""
    with opened(content) as file:

        def read(start: int, length: int) -> bytes:
            file.seek(start)
            return file.read(length)

        return _ends(size_of(content), read)


def _ends(size: int, read: Callable[[int, int], bytes]) -> str:
    length = min(size, _END_BYTES)
    return f"{size} {bytes_digest(read(0, length) + read(size - length, length) if size else b'')}"


def _place(given: str) -> Path:
    """A path or a URL, in a form that shows whether one lies within another."""
    if given.startswith("file://"):
        return Path("/", given.removeprefix("file://")).resolve()
    return Path(given) if is_url(given) else Path(given).expanduser().resolve()
