"""`metrics.csv`: one row per logged optimiser step, which a resumed run rewinds to its checkpoint."""

import csv
import io
import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from selftaught.errors import UserError
from selftaught.files.aside import set_aside
from selftaught.files.storage import replacing, sync, writing
from selftaught.files.tables import Layout, decimal_marks, layout_of, names_in, number_in, read_metrics

log = logging.getLogger(__name__)
Row = dict[str, str]
_BLOCK = 10_000
_PLAIN = re.compile(r"(?:[-+.0-9e]+|nan|inf)*+")


def _line(cells: list[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().removesuffix("\r\n").encode() + b"\n"


def _cell(value: Any) -> str:
    number = float(value)
    return str(int(number)) if number.is_integer() and abs(number) < 1e15 else f"{number:.9g}"


def _number(cell: str, mark: str | None = ".") -> float | None:
    try:
        return number_in(cell, mark)
    except ValueError:
        return None


def _step_in(row: Row) -> int | None:
    step = _number(row.get("step", ""))
    return int(step) if step is not None and step >= 0 and step.is_integer() else None


class MetricsFile(Logger):
    """Merges all that is logged at one step into one row. It writes between `rewind` and `finalize` only."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.last_row: Row = {}
        self._columns = ["step"]
        self._last_row_offset = 0
        self._open = False

    @property
    def name(self) -> str:
        return self.path.parent.name

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """The run's settings are in `config.yaml`."""

    def rewind(self, last_row: Row, keep_from: float = math.inf) -> None:
        """Make the file what it was when `last_row` ended it; an empty row stands for the start of the run.

        The file as it stands is set aside if it reaches the step `keep_from`, or if another program has changed it.
        """
        self.last_row = dict(last_row)
        rows: Iterable[Row] = ()
        names: set[str] = set()
        if self.path.exists() and self.path.stat().st_size:
            try:
                names, rows = self._history(keep_from)
            except UserError as error:
                log.warning("%s It is kept as %s, and a new one begins.", error, set_aside(self.path, copy=True))
        elif last_row:
            log.warning("%s is missing or empty, so a new one begins at step %s.", self.path, last_row["step"])
        self._rewrite(names | last_row.keys(), rows)
        self._open = True

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not self._open or not metrics:
            return
        # Lightning counts from 0; a row carries the number of steps done, as a checkpoint's name does.
        label = self.last_row.get("step", "1") if step is None else str(step + 1)
        with writing(self.path):
            if int(label) > self._last_step:
                self._last_row_offset = self.path.stat().st_size
                self.last_row = {"step": label}
            self.last_row.update((name, _cell(value)) for name, value in metrics.items() if name != "step")
            if self.last_row.keys() - self._columns:
                self._rewrite({*self._columns, *self.last_row}, self._earlier_rows())
                return
            with self.path.open("r+b") as file:
                file.seek(self._last_row_offset)
                file.write(self._format(self.last_row))
                file.truncate()

    def sync(self) -> None:
        sync(self.path)

    def finalize(self, status: str) -> None:
        self._open = False

    @property
    def _last_step(self) -> int:
        return int(self.last_row.get("step", -1))

    def _format(self, row: Row) -> bytes:
        return _line([row.get(name, "") for name in self._columns])

    def _rows(self) -> Iterator[Row]:
        columns, rows = read_metrics(self.path)
        return ({name: cell for name, cell in zip(columns, row, strict=False) if cell} for row in rows)

    def _earlier_rows(self) -> Iterator[Row]:
        """Those before `last_row`, from a file that is in order."""
        for row in self._rows():
            if (step := _step_in(row)) is None or step >= self._last_step:
                return
            yield row

    def _history(self, keep_from: float) -> tuple[set[str], Iterable[Row]]:
        """The names in the rows before `last_row`, and those rows."""
        columns, rows = read_metrics(self.path)
        ours = layout_of(self.path) == Layout() and columns == ["step", *sorted(set(columns) - {"step", ""})]
        names: set[str] = set()
        previous, cut_short = -1, False
        for cells in rows if ours else ():
            row = {name: cell for name, cell in zip(columns, cells, strict=False) if cell}
            step = _step_in(row)
            whole = len(cells) == len(columns) and cells[0] == str(step) and _PLAIN.fullmatch("".join(cells))
            if cut_short or step is None or step <= previous or not whole:
                # A kill can cut the file's last row short, which lies after the checkpoint's.
                ours, cut_short = ours and not cut_short and step is not None and previous >= self._last_step, True
            elif (previous := step) < self._last_step:
                names.update(row)
        if not ours:
            return self._recovered()
        if previous < self._last_step:
            log.warning("%s has no rows from after step %d up to the checkpoint's.", self.path, max(0, previous))
        if previous >= keep_from:
            aside = set_aside(self.path, copy=True)
            log.warning("The rows after step %d leave %s, and stay in %s.", max(0, self._last_step), self.path, aside)
        return names, self._earlier_rows()

    def _recovered(self) -> tuple[set[str], list[Row]]:
        """The numbers in a file that another program has saved, in the order of their steps."""
        header, stream = read_metrics(self.path)
        names, layout = names_in(header), layout_of(self.path)
        by_step: dict[int, Row] = {}
        others = 0
        while rows := list(islice(stream, _BLOCK)):
            marks = decimal_marks(rows, layout)
            for cells in rows:
                found = {
                    name: _number(cell.strip(), mark)
                    for name, cell, mark in zip(names, cells, marks, strict=False)
                    if name and cell
                }
                numbers = {name: _cell(number) for name, number in found.items() if number is not None}
                # With more cells than names, the others may lie under the wrong ones.
                step = None if any(cells[len(names) :]) else _step_in(numbers)
                others += sum(map(bool, cells)) - (0 if step is None else len(numbers))
                if step is not None and step < self._last_step and len(numbers) > 1:
                    by_step[step] = numbers | by_step.get(step, {})
        log.warning(
            "Another program has changed %s. It is kept as %s, and the run goes on from %d earlier rows of it%s.",
            *(self.path, set_aside(self.path, copy=True), len(by_step)),
            f", without {others} cells that are not a step's numbers" * bool(others),
        )
        return {name for row in by_step.values() for name in row}, [by_step[step] for step in sorted(by_step)]

    def _rewrite(self, names: set[str], rows: Iterable[Row]) -> None:
        self._columns = ["step", *sorted(names - {"step"})]
        with replacing(self.path) as temporary, temporary.open("wb") as file:
            file.write(_line(self._columns))
            file.writelines(map(self._format, rows))
            self._last_row_offset = file.seek(0, os.SEEK_CUR)
            if self.last_row:
                file.write(self._format(self.last_row))
