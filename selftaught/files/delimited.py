"""Records from a CSV or TSV file, as a program or a spreadsheet saved it. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from selftaught.errors import UserError
from selftaught.files.records import RECORD_LIMIT, Broken, Record
from selftaught.files.text import Notice, is_damaged, log, open_text

_TITLE_LIMIT = 20
_DELIMITERS = ",;\t|"
_DECLARATION = re.compile(r'"?sep=.?"?\s*', re.IGNORECASE)
_QUOTING_SAMPLE = 2**20
_OPEN, _QUOTED = re.compile(r'"(?:[^"]|"")*+'), re.compile(r'"(?:[^"]|"")*+"')
_GUARDED = re.compile(r'="((?:[^"]|"")*)"')
"""The formula with which an export keeps a spreadsheet from making 007 a number."""


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter, as people type it."""
    quoted: bool = True


def read_delimited(path: Path, column: str, notice: Notice = log.warning) -> Iterator[Record | Broken]:
    """Each row as a mapping from the header's names. The header is the line that has `column`, or else the first."""
    if (header := _header_of(path, [column])) is None:
        return
    if column not in header.names and column in (lowered := [name.lower() for name in header.names]):
        notice(f"{path}: the header has {column} in capitals, so all its names are read in small letters")
        header = header._replace(names=lowered)
    yield from _rows(path, header, notice)


def read_table(path: Path, columns: Sequence[str], notice: Notice) -> Iterator[Record | Broken]:
    """As `read_delimited`, for a header that may have any of `columns`, and a TSV file that may quote nothing."""
    if (header := _header_of(path, columns)) is None:
        return
    if header.delimiter == "\t" and _is_unquoted(path, header):
        notice(f"{path}: its quotes do not enclose cells, so they are read as text")
        header = header._replace(quoted=False)
    yield from _rows(path, header, notice)


def _is_unquoted(path: Path, header: _Header) -> bool:
    """Whether each of its first lines is a whole row, and some cell opens with a quote that does not enclose it."""
    with open_text(path, lambda _: None) as stream:
        rows = [line.rstrip("\n").split("\t") for line in stream.readlines(_QUOTING_SAMPLE)[header.line :]]
    rows = [cells for cells in rows if any(cells)]
    quoted = [cell for cells in rows for cell in cells if cell.startswith('"')]
    is_whole = all(len(cells) == len(header.names) for cells in rows)
    closed = "".join(quoted).count('"') % 2 == 0 and len(header.names) == 1  # a lone column's cell may span lines
    return is_whole and any(not _QUOTED.fullmatch(cell) and not (closed and _OPEN.fullmatch(cell)) for cell in quoted)


def _rows(path: Path, header: _Header, notice: Notice) -> Iterator[Record | Broken]:
    if twice := [name for name, count in Counter(header.names).items() if name and count > 1]:
        raise UserError(f"{path}, line {header.line}: the column {twice[0]} is a duplicate. Give it once.")
    with open_text(path, notice) as stream:
        if any(line.strip(_DELIMITERS + " \n") for line in _titles(list(islice(stream, header.line - 1)))):
            notice(f"{path}: the header is line {header.line}, and what stands above it is left out")
        quoting: Any = csv.QUOTE_MINIMAL if header.quoted else csv.QUOTE_NONE
        rows = csv.reader(
            stream, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True, quoting=quoting
        )
        line, said = header.line, set[str]()

        def once(message: str) -> None:
            if message not in said:
                said.add(message)
                notice(f"{path}, line {line}: {message}")

        while True:
            try:
                for cells in rows:
                    if (
                        line > header.line
                        and any(map(str.strip, cells))
                        and (row := _record(line, cells, header, once))
                    ):
                        yield row
                    line = header.line + rows.line_num
                return
            except csv.Error as error:
                last = header.line + rows.line_num - 1
                reach = f", in a row that runs to line {last}" * (last > line)
                yield Broken(line, f"{error}{reach}. Put a cell that holds a quote in quotes, and double its own")
                line = last + 1


def _titles(lines: list[str]) -> list[str]:
    return [line for line in lines if not _DECLARATION.fullmatch(line)]


def _record(line: int, cells: list[str], header: _Header, notice: Notice) -> Record | Broken | None:
    names, text = header.names, "".join(cells)
    if is_damaged(text):
        return Broken(line, "not valid UTF-8")
    if any(cells[len(names) :]) or any(names[len(cells) :]):
        remedy = f". Put a cell that holds {header.delimiter!r} in quotes" * (len(cells) > len(names))
        return Broken(line, f"{len(cells)} cells under a header of {len(names)}{remedy}")
    if names[0].lower() in cells[0].lower() and [_name(cell).lower() for cell in cells] == list(map(str.lower, names)):
        notice("the header comes again, and is left out")
        return None
    if '="' in text:
        cells = [found[1].replace('""', '"') if (found := _GUARDED.fullmatch(cell)) else cell for cell in cells]
    record = dict(zip(names, cells, strict=False))
    if record.pop("", None) is not None and (unnamed := [n for n, cell in enumerate(cells) if cell and not names[n]]):
        if unnamed != [0]:
            return Broken(line, f"column {unnamed[-1] + 1} has no name in the header")
        notice("the first column has no name, and is left out as the rows' numbers")
    return Record(line, record)


def _name(cell: str) -> str:
    return cell.lstrip("\ufeff").strip()


def _header_of(path: Path, columns: Sequence[str]) -> _Header | None:
    """csv.Sniffer goes by the cells, and prose misleads it."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    wanted = set(map(str.lower, columns))
    with open_text(path, lambda _: None) as stream:
        lines = [stream.readline(2**20) for _ in range(_TITLE_LIMIT + 1)]
    delimiters = "\t" * (".tsv" in map(str.lower, path.suffixes)) + _DELIMITERS
    first: _Header | None = None
    widest_title = 1
    for number, line in enumerate(lines, start=1):
        if not line.strip(_DELIMITERS + ' "\n') or _DECLARATION.fullmatch(line):
            continue
        readings = [_split(number, line, delimiter) for delimiter in delimiters]
        fitting = [each for each in readings if not wanted.isdisjoint(map(str.lower, each.names))]
        header = max(fitting or readings, key=lambda each: len(each.names))
        width = sum(map(bool, header.names))
        # A line that is as wide as one above it is a row of that header, whatever its cells say.
        if fitting and (width > widest_title or widest_title == 1 or header.delimiter != (first or header).delimiter):
            return header
        first, widest_title = first or header, max(widest_title, width)
    return first


def _split(number: int, line: str, delimiter: str) -> _Header:
    spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=spaced))
    return _Header(number, [_name(cell) for cell in cells], delimiter, spaced)
