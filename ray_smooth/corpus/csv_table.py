"""Streams the rows of a CSV or TSV file, each with its place."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_smooth.corpus.fields import BadRecord, Rows, parse
from ray_smooth.corpus.json_values import RECORD_CHARACTERS, too_long
from ray_smooth.corpus.messages import is_chat
from ray_smooth.corpus.records import has_shape
from ray_smooth.errors import SmoothError
from ray_smooth.utils.notes import note
from ray_smooth.utils.text import open_text

_SEPARATORS, _NO_SEPARATOR = ",;\t|", "\x1f"
_TITLE_LINES = 10  # at most, above a header
_QUOTED_SHARE = 0.25  # of the rows. More than stray quotes would pair up by chance
_FEW_LINES = 4
_LIKE_MESSAGES = re.compile(r"""\[?\s*\{\s*['"](role|from|content|value)['"]\s*:""")


@dataclass(frozen=True)
class _Row:
    where: str
    lines: list[str]
    cells: list[str] | csv.Error


@dataclass(frozen=True)
class _Table:
    path: Path
    first: int  # the header's line
    separator: str

    def rows(self, quoted: bool) -> Iterator[_Row]:
        """The header, and then each row. Unless the table is `quoted`, a quote is plain text."""
        taken: list[str] = []

        def lines() -> Iterator[str]:
            for number, line in _lines(self.path):
                if number >= self.first:
                    taken.append(line)
                    yield line

        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(lines(), delimiter=self.separator, quoting=quoting, strict=True)
        while True:
            where = f"{self.path}, line {self.first + reader.line_num}"
            try:
                cells: list[str] | csv.Error = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cells = error
            yield _Row(where, list(taken), cells)
            taken.clear()

    def is_quoted(self) -> bool:
        """Whether its quotes are those of CSV. Raises if they could as well be part of the text.

        TSV and single columns are often written with no quoting at all.
        """
        rows = self.rows(quoted=True)
        header = next(rows)
        if isinstance(header.cells, csv.Error):
            return True
        kinds, joined = Counter([self._kind(header)]), []
        for row in rows:
            kinds[self._kind(row)] += 1
            if self._may_be_rows(row, len(header.cells)):
                joined.append(row)
        quoted, stray = kinds["quoted"] + kinds["doubled"], kinds["bare"] + kinds["invalid"]
        often = quoted >= max(_QUOTED_SHARE * kinds.total(), 2) and not kinds["invalid"]
        by_a_writer = bool(often or kinds["doubled"] or '"' in header.lines[0])
        stands_out = len(joined) == 1 and len(joined[0].lines) > _FEW_LINES and kinds["plain"] > 1
        if joined and (stray or stands_out or not by_a_writer):
            raise SmoothError(
                f"The quote at {joined[0].where} runs over {len(joined[0].lines):,} lines that "
                "could be rows. Set data.quotes=csv if they are one cell, or data.quotes=text if "
                "quotes are part of the text."
            )
        return by_a_writer or not stray or self.separator not in ("\t", _NO_SEPARATOR)

    def _kind(self, row: _Row) -> str:
        """How a row uses quotes. Only a CSV writer doubles one, and none leaves one bare."""
        if isinstance(row.cells, csv.Error):
            return "invalid" if len(row.lines) == 1 else "unclosed"
        has_quote, text = any('"' in cell for cell in row.cells), "".join(row.lines)
        if self.separator.join(row.cells) == text.rstrip("\n"):
            return "bare" if has_quote else "plain"
        return "doubled" if has_quote and '""' in text else "quoted"

    def _may_be_rows(self, row: _Row, columns: int) -> bool:
        """Whether a quoted cell runs over lines of which most have the cells of a whole row."""
        like_rows = [
            line.count(self.separator) == columns - 1 and not line.startswith((self.separator, " "))
            for line in row.lines[1:]
            if line != "\n"
        ]
        return isinstance(row.cells, list) and 2 * sum(like_rows) > len(like_rows)


def csv_rows(path: Path, known: Callable[[str], bool], quotes: str) -> Rows:
    """The rows under the first line that names a `known` column. `quotes` is `data.quotes`."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARACTERS))
    if not (table := _find_table(path, known)):
        return
    header: list[str] = []
    for row in table.rows(table.is_quoted() if quotes == "auto" else quotes == "csv"):
        if isinstance(row.cells, csv.Error):
            message = (
                f"{row.where} is not valid CSV ({row.cells}). Check its quotes, or set "
                "data.quotes=text if they are part of the text."
            )
            if len(row.lines) > 1 or not header:  # it may have swallowed any number of rows
                raise SmoothError(message)
            yield row.where, BadRecord(message, "not valid CSV")
        elif not header:
            header = _names(row.where, row.cells)
        elif any(cell.strip() for cell in row.cells):
            yield row.where, _record(row.where, header, row.cells)


def find_separator(header: str, usual: str, known: Callable[[str], bool]) -> str | None:
    """The separator that sets a `known` column apart in this line."""
    # A single column has no separator, so a spreadsheet may leave its commas unquoted.
    for separator in (_NO_SEPARATOR, usual, *_SEPARATORS):
        if any(known(name.strip(' "\n')) for name in header.split(separator)):
            return separator
    return None


def _find_table(path: Path, known: Callable[[str], bool]) -> _Table | None:
    """None for an empty file."""
    usual, stated = "\t" if ".tsv" in path.name.lower() else ",", None
    titles: list[tuple[int, str]] = []
    for number, line in _lines(path):
        if not titles and (match := re.fullmatch(r"sep=(.)\n", line)):  # as Excel writes it
            stated = match[1]
        elif separator := find_separator(line, stated or usual, known):
            if titles:
                note(f"The header of {path} is on line {number}. What is above is not read.")
            return _Table(path, number, stated or separator)
        elif line.strip(f" \n{_SEPARATORS}"):
            titles.append((number, line))
        if len(titles) > _TITLE_LINES:
            break
    if titles:
        raise SmoothError(
            f"{path} has no header that names a column of text. Line {titles[0][0]} is "
            f"{titles[0][1].strip()[:200]!r}. Add a header, or set data.column."
        )
    return None


def _names(where: str, header: list[str]) -> list[str]:
    while len(header) > 1 and not header[-1]:  # text must not spill into a spare column
        header.pop()
    if len(named := [name for name in header if name]) > len(set(named)):
        raise SmoothError(f"{where} names a column twice. Keep one.")
    return header


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path, lenient=True) as file:
        for number, line in enumerate(iter(lambda: file.readline(RECORD_CHARACTERS + 1), ""), 1):
            if len(line) > RECORD_CHARACTERS:
                raise too_long(f"{path}, line {number}")
            yield number, line


def _record(where: str, header: list[str], cells: list[str]) -> dict[str, Any] | BadRecord:
    if len(cells) < len(header) or any(cells[len(header) :]):
        return BadRecord(
            f"{where} has {len(cells)} cells, and the header has {len(header)}. "
            "Put quotes around text that holds the separator or a line break.",
            "not valid CSV",
        )
    return {name: _cell(where, name, cell) for name, cell in zip(header, cells, strict=False)}


def _cell(where: str, name: str, text: str) -> Any:
    """A cell's value: messages if it holds them as JSON or as a Python list, and else its text."""
    if text.startswith(("[", "{")) and re.search("role|from", text, re.IGNORECASE):
        with suppress(ValueError):
            value = parse(text)
            is_object = is_chat([value]) or (name in ("request", "body") and has_shape(value, None))
            return value if is_chat(value) or (is_object and name != "text") else text
    if _LIKE_MESSAGES.match(text) and text.rstrip().endswith("]"):
        return BadRecord(
            f"{where}: {name!r} looks like a list of messages, but is neither JSON nor a Python "
            "list. Write it as JSON."
        )
    return text
