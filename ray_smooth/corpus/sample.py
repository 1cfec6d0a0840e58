"""Draws a seeded sample of examples from all over the user's data, in one pass."""

import heapq
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ray_smooth.corpus import tables
from ray_smooth.corpus.crowding import fit
from ray_smooth.corpus.encode import Draft, Encoder, Example
from ray_smooth.corpus.fields import BadRecord, Rows
from ray_smooth.corpus.files import dataset_name, find_files
from ray_smooth.corpus.records import recognize
from ray_smooth.corpus.rows import file_rows, listed_rows
from ray_smooth.corpus.windows import windows
from ray_smooth.errors import SmoothError
from ray_smooth.settings.schema import Data
from ray_smooth.utils.grouping import lists_by_key
from ray_smooth.utils.notes import note

Sources = Iterable[tuple[Path, Rows]]  # each with the folder that its pictures' paths start from

_REACHES = (1, 8, 64)  # how much of each record to hold. A long shared prefix takes another pass


@dataclass(frozen=True)
class Request:
    """What to draw. `records` stand in for `data.path`."""

    section: str  # of the settings that ask for it: data or evaluate
    data: Data
    seed: int
    spare: int = 0  # further examples, which do not change the first `data.samples`
    records: Sequence[Any] | None = None


def sample(request: Request, encoder: Encoder) -> tuple[list[Example], list[Example]]:
    """At most `data.samples` examples, and at most `spare` others."""
    data, records, sees = request.data, request.records, bool(encoder.sight)
    if records is not None:
        return _from_records(lambda: [(Path(), listed_rows(records))], request, encoder)
    assert data.path
    if name := dataset_name(data.path):
        rows = partial(tables.dataset_rows, name, data, request.seed, sees)
        return _from_records(lambda: [(Path(name), rows())], request, encoder)
    files = find_files(f"{request.section}.path", data.path, data.column)
    if "text" not in files.values():

        def read() -> Sources:
            for path, kind in files.items():
                yield path.parent, file_rows(path, kind, data, sees, len(files) == 1)

        return _from_records(read, request, encoder)
    parts = windows(list(files), data.samples, request.spare, encoder.room, encoder.each)
    first, second = ([encoder.window(*one) for one in some if one.ids] for some in parts)
    return first, second


def _from_records(
    read: Callable[[], Sources], request: Request, encoder: Encoder
) -> tuple[list[Example], list[Example]]:
    for reach in _REACHES:
        chosen, others = _Draw(request, encoder, reach).run(read())
        first = fit(chosen, encoder)
        if not first.needs_more:
            break
    note(*_remarks(chosen))
    if first.longest_prefix:
        section, crowded = request.section, sum(bool(one.prefix) for one in first.examples)
        note(
            f"{crowded:,} of {len(chosen):,} sequences start with up to {first.longest_prefix:,} "
            f"tokens that others repeat, which would crowd out their turns at "
            f"{section}.length={encoder.length}. Each keeps a part of that prefix, and then its "
            f"own tokens. For whole prefixes, set {section}.length="
            f"{first.longest_prefix + encoder.length}."
        )
    return first.examples, fit(others, encoder, chosen if first.longest_prefix else ()).examples


@dataclass(frozen=True)
class _Refused:
    """A record that has no draft. It stops the run only if it stays in the sample."""

    where: str
    fault: str


class _Draw:
    """Gives each record a lot, and holds the drafts of those with the largest."""

    def __init__(self, request: Request, encoder: Encoder, reach: int) -> None:
        self._request, self._encoder, self._reach = request, encoder, reach
        self._kept: list[tuple[float, int, Draft | _Refused]] = []
        self._skipped: Counter[str] = Counter()
        self._first: dict[str, tuple[str, str]] = {}  # by cause: a place, and its fault

    def run(self, sources: Sources) -> tuple[list[Draft], list[Draft]]:
        """The sample and the spare drafts, each in the data's order."""
        data, chance = self._request.data, random.Random(self._request.seed)
        room, empty, first_empty = data.samples + self._request.spare, 0, ""
        rows = ((folder, *row) for folder, some in sources for row in some)
        for number, (folder, where, value) in enumerate(rows):
            try:
                if isinstance(value, BadRecord):
                    raise value
                record = recognize(where, value, data.column)
            except BadRecord as error:
                self._reject(where, error)
                continue
            if record.empty:
                empty, first_empty = empty + 1, first_empty or where
                continue
            lot = chance.random()
            if len(self._kept) == room and lot < self._kept[0][0]:
                continue
            try:
                draft: Draft | _Refused = self._encoder.draft(record, self._reach, folder)
            except BadRecord as error:
                if data.on_error == "skip":
                    self._reject(where, error)
                    continue
                draft = _Refused(where, str(error))
            push = heapq.heappush if len(self._kept) < room else heapq.heappushpop
            push(self._kept, (lot, number, draft))
        if empty:
            note(f"Left out {empty:,} empty records, the first at {first_empty}.")
        self._kept = [(lot, n, one) for lot, n, old in self._kept if (one := self._shown(old))]
        note(*self._skipped_notes())
        best = sorted(self._kept, reverse=True)
        chosen, others = (
            [draft for _, _, draft in sorted(some, key=lambda entry: entry[1])]
            for some in (best[: data.samples], best[data.samples :])
        )
        for draft in chosen:
            if isinstance(draft, _Refused):
                self._reject(draft.where, BadRecord(draft.fault))
        if refused := [draft.where for draft in others if isinstance(draft, _Refused)]:
            note(f"Not held out: {len(refused):,} bad records, the first at {refused[0]}.")
        return _drafts(chosen), _drafts(others)

    def _shown(self, draft: Draft | _Refused) -> Draft | _Refused | None:
        """The processor is slow, so it gets only the drafts that have stayed."""
        try:
            return self._encoder.shown(draft) if isinstance(draft, Draft) else draft
        except BadRecord as error:
            if self._request.data.on_error == "stop":
                return _Refused(draft.where, str(error))
            self._reject(draft.where, error)
            return None

    def _reject(self, where: str, error: BadRecord) -> None:
        if self._request.data.on_error == "stop":
            raise SmoothError(f"{error} To leave such records out, set data.on_error=skip.")
        self._skipped[error.cause] += 1
        self._first.setdefault(error.cause, (where, str(error)))

    def _skipped_notes(self) -> list[str]:
        """They name only places. A fault may quote its record, and notes go into the report."""
        if self._skipped and not self._kept:
            first = next(iter(self._first.values()))[1]
            raise SmoothError(f"No record can be read. The first fault: {first}")
        return [
            f"Skipped {count:,} bad records ({cause}). The first: {self._first[cause][0]}."
            for cause, count in self._skipped.items()
        ]


def _drafts(entries: Iterable[Draft | _Refused]) -> list[Draft]:
    return [entry for entry in entries if isinstance(entry, Draft)]


def _remarks(drafts: Sequence[Draft]) -> list[str]:
    """One note for each kind of thing that is left out of the sample."""
    places = lists_by_key((remark, draft.where) for draft in drafts for remark in draft.remarks)
    return [
        f"{remark}: in {len(found):,} of {len(drafts):,} sampled records, the first at {found[0]}."
        for remark, found in places.items()
    ]
