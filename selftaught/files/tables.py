"""Reading a run's `metrics.csv`, as we wrote it or as a spreadsheet has saved it since."""

import csv
import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from selftaught.errors import UserError, explained
from selftaught.files.text import open_text

_TITLE_LIMIT = 20
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
"""Numbers with thousands separators, by their decimal mark."""
_SPACED = re.compile(r"(?<=\d)\s(?=\d{3}(?!\d))")
_DECIMAL = {mark: re.compile(rf"(?<![\d.,])0[{mark}]\d|\d[{mark}](\d\d?|\d{{4,}})(?![\d.,])") for mark in ".,"}
"""What shows that a mark is the decimal one."""


class Layout(NamedTuple):
    delimiter: str = ","
    titles: int = 0
    """Records above the header."""


def layout_of(path: Path) -> Layout:
    """The header is the first record with a cell `step`. csv.Sniffer would be misled by decimal commas."""
    for delimiter in ",;\t|":
        with open_text(path, lambda _: None) as stream, explained(f"Cannot read {path}", csv.Error):
            for titles, record in enumerate(islice(csv.reader(stream, delimiter=delimiter), _TITLE_LIMIT + 1)):
                if any(cell.strip().lower() == "step" for cell in record):
                    return Layout(delimiter, titles)
    raise UserError(f"{path} has no column `step` in its first {_TITLE_LIMIT + 1} lines.")


def read_metrics(path: Path) -> tuple[list[str], Iterator[list[str]]]:
    """The columns, and the rows in the file's order, as they were typed. Blank rows are left out."""
    layout = layout_of(path)

    def records() -> Iterator[list[str]]:
        with open_text(path) as stream, explained(f"Cannot read {path}", csv.Error):
            yield from islice(csv.reader(stream, delimiter=layout.delimiter), layout.titles, None)

    rows = records()
    return next(rows), filter(any, rows)


def names_in(header: list[str]) -> list[str]:
    """Empty for a column that has no name of its own."""
    stripped = [name.strip() for name in header]
    names = stripped if len(set(stripped)) == len(set(header)) else header
    names = ["step" if each.lower() == "step" else name for name, each in zip(names, stripped, strict=True)]
    firsts = {name: number for number, name in reversed(list(enumerate(names)))}
    return [name if firsts[name] == number else "" for number, name in enumerate(names)]


def decimal_marks(rows: list[list[str]], layout: Layout) -> list[str | None]:
    """Each column's: the one that its own cells show, or else the one that the others do."""
    columns = ["\n".join(cells) for cells in zip_longest(*rows, fillvalue="")]
    usual = _decimal_mark("\n".join(columns), layout)
    return [_shown_mark(cells) or usual for cells in columns]


def _shown_mark(cells: str) -> str | None:
    marks = [mark for mark, pattern in _DECIMAL.items() if mark in cells and pattern.search(cells)]
    return marks[0] if len(marks) == 1 else None


def _decimal_mark(cells: str, layout: Layout) -> str | None:
    """None if the cells show both, or leave it open."""
    if not re.search(r"\d,\d", cells):
        return "."
    return _shown_mark(cells) or ("," if layout.delimiter == ";" and "." not in cells else None)


def number_in(cell: str, mark: str | None) -> float:
    if mark == "." and cell.isascii() and "," not in cell and " " not in cell:
        return float(cell)
    cell = _SPACED.sub("", cell).replace("\N{MINUS SIGN}", "-")
    if mark is None and any(pattern.fullmatch(cell) for pattern in _GROUPED.values()):
        raise ValueError(f"{cell} may have thousands or decimals")
    if mark is not None and _GROUPED[mark].fullmatch(cell):
        cell = cell.replace("," if mark == "." else ".", "")
    return float(cell.replace(",", "."))
