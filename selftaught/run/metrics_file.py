"""`metrics.csv`: one row per logged optimiser step, which a resumed run rewinds to its checkpoint."""

import csv
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from selftaught.files.storage import replacing, sync
from selftaught.files.text import open_text

Row = dict[str, str]


def _line(cells: list[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().removesuffix("\r\n").encode() + b"\n"


def _cell(value: Any) -> str:
    number = float(value)
    return str(int(number)) if number.is_integer() and abs(number) < 1e15 else f"{number:.9g}"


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

    def rewind(self, last_row: Row) -> None:
        """Make the file what it was when `last_row` ended it; an empty row stands for the start of the run."""
        self.last_row = dict(last_row)
        names = {name for row in self._earlier_rows() for name in row}
        self._rewrite(names | last_row.keys())
        self._open = True

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not self._open or not metrics:
            return
        # Lightning counts from 0; a row carries the number of steps done, as a checkpoint's name does.
        label = self.last_row.get("step", "1") if step is None else str(step + 1)
        if int(label) > int(self.last_row.get("step", 0)):
            self._last_row_offset = self.path.stat().st_size
            self.last_row = {"step": label}
        self.last_row.update((name, _cell(value)) for name, value in metrics.items() if name != "step")
        if self.last_row.keys() - self._columns:
            self._rewrite({*self._columns, *self.last_row})
            return
        with self.path.open("r+b") as file:
            file.seek(self._last_row_offset)
            file.write(self._format(self.last_row))
            file.truncate()

    def sync(self) -> None:
        sync(self.path)

    def finalize(self, status: str) -> None:
        self._open = False

    def _format(self, row: Row) -> bytes:
        return _line([row.get(name, "") for name in self._columns])

    def _earlier_rows(self) -> Iterator[Row]:
        """The stored rows before `last_row`. A row that a kill cut short comes later, so it is never read."""
        if not self.last_row or not self.path.exists():
            return
        with open_text(self.path) as stream:
            previous = 0
            for row in csv.DictReader(stream):
                step = row.get("step") or ""
                if not step.isdigit() or not previous < int(step) < int(self.last_row["step"]):
                    return
                previous = int(step)
                yield {name: cell for name, cell in row.items() if name and cell}

    def _rewrite(self, names: set[str]) -> None:
        self._columns = ["step", *sorted(names - {"step"})]
        with replacing(self.path) as temporary, temporary.open("wb") as file:
            file.write(_line(self._columns))
            file.writelines(self._format(row) for row in self._earlier_rows())
            self._last_row_offset = file.seek(0, os.SEEK_CUR)
            if self.last_row:
                file.write(self._format(self.last_row))
