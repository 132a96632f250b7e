"""Reading a run's `metrics.csv`, as we wrote it or as a spreadsheet has saved it since."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from selftaught.errors import UserError, explained
from selftaught.files.text import open_text

_TITLE_LIMIT = 20


class Layout(NamedTuple):
    delimiter: str = ","
    titles: int = 0
    """Records above the header."""


def layout_of(path: Path) -> Layout:
    """The header is the first record with a cell `step`. csv.Sniffer would be misled by decimal commas."""
    for delimiter in ",;\t|":
        with open_text(path, lambda _: None) as stream, explained(f"Cannot read {path}", csv.Error):
            for titles, record in enumerate(islice(csv.reader(stream, delimiter=delimiter), _TITLE_LIMIT + 1)):
                if "step" in map(str.strip, record):
                    return Layout(delimiter, titles)
    raise UserError(f"{path} has no column `step` in its first {_TITLE_LIMIT + 1} lines.")


def read_metrics(path: Path) -> tuple[list[str], Iterator[list[str]]]:
    """The columns, and the rows in the file's order, with decimal points. Blank rows are left out."""
    layout = layout_of(path)

    def records() -> Iterator[list[str]]:
        with open_text(path) as stream, explained(f"Cannot read {path}", csv.Error):
            yield from islice(csv.reader(stream, delimiter=layout.delimiter), layout.titles, None)

    rows = records()
    columns = ["step" if name.strip() == "step" else name for name in next(rows)]
    cleaned = ([cell and cell.strip().replace(",", ".") for cell in row] for row in rows)
    return columns, filter(any, cleaned)
