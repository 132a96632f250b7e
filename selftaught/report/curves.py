"""The curves in a `metrics.csv`, read a block at a time so that its length costs no memory."""

import csv
import io
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.csv

from selftaught.errors import explained, listed
from selftaught.files.tables import Layout, decimal_marks, layout_of, names_in, number_in
from selftaught.files.text import open_text

POINTS = 600
"""As many as a chart can show."""
_BLOCK, _LINE_LIMIT, _WAITING = 2**22, 2**24, 2048
Column = tuple[np.ndarray, np.ndarray]
"""A block's values, and whether each row has one."""


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


@dataclass
class Logged:
    curves: dict[str, Curve] = field(default_factory=dict)
    steady: set[str] = field(default_factory=set)
    """The names that had one value throughout."""
    thinned: set[str] = field(default_factory=set)
    """The names whose points, between step 0 and the last, are means of neighbours."""
    notes: list[str] = field(default_factory=list)
    """What the file holds and the curves do not."""


class _Gatherer:
    """Sums a column's points over stretches of steps, which double in length whenever there are too many."""

    def __init__(self, most: int | None) -> None:
        self.most, self.width = most, 1
        self.low, self.high, self.last = math.inf, -math.inf, (-1.0, 0.0)
        self._sums = np.empty((3, 0))
        """Of steps, values and ones."""
        self._waiting: list[np.ndarray] = []
        self._count = 0

    def add(self, steps: np.ndarray, values: np.ndarray) -> None:
        self.low, self.high = min(self.low, values.min()), max(self.high, values.max())
        if steps[latest := steps.argmax()] >= self.last[0]:
            self.last = steps[latest], values[latest]
        self._waiting.append(np.array([steps, values]))
        self._count += len(steps)
        if self.most and (self._count > _WAITING or len(self._waiting) > _WAITING // 16):
            self._merge()

    def _merge(self) -> None:
        sums = np.hstack([self._sums, *(np.vstack([each, np.ones(each.shape[1])]) for each in self._waiting)])
        if (np.diff(places := sums[0] / sums[2]) < 0).any():
            sums, places = sums[:, (order := places.argsort(kind="stable"))], places[order]
        while True:
            starts = np.flatnonzero(np.diff(np.ceil(places / self.width), prepend=-1))
            if self.most is None or len(starts) <= self.most:
                break
            self.width *= 2
        self._sums, self._waiting, self._count = np.add.reduceat(sums, starts, axis=1), [], 0

    def curve(self) -> tuple[Curve, bool]:
        """Also whether it was thinned. It then ends with the last point as it was logged."""
        self._merge()
        steps, values = self._sums[:2] / self._sums[2]
        if self.width == 1:
            return Curve(steps, values), False
        before = steps < self.last[0]
        return Curve(np.append(steps[before], self.last[0]), np.append(values[before], self.last[1])), True


class _Faults:
    """How much was left out for each reason, and where first."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.places: dict[str, dict[str, str]] = {}

    def add(self, reason: str, column: str, example: str, count: int = 1) -> None:
        self.counts[reason] += int(count)
        self.places.setdefault(reason, {}).setdefault(column, example)

    def notes(self) -> Iterator[str]:
        for reason, count in self.counts.items():
            examples = listed((f"{column} {each}".strip() for column, each in self.places[reason].items()), 3)
            yield f"left out {count:,} {reason.replace('(s)', 's' * (count > 1))}: {examples}."


def read_curves(path: Path, most: int | None = None) -> Logged:
    """A curve of more than `most` points is thinned. Rows may come in any order."""
    with open_text(path, lambda _: None) as stream:
        if not stream.readline(_LINE_LIMIT).endswith("\n") and not stream.read(1):
            return Logged()  # the header is being written
    layout, faults, logged = layout_of(path), _Faults(), Logged()
    with open_text(path) as stream, explained(f"Cannot read {path}", csv.Error), np.errstate(all="ignore"):
        head = csv.reader(iter(stream.readline, ""), delimiter=layout.delimiter)
        header = [next(head) for _ in range(layout.titles + 1)][-1]
        names, line = names_in(header), head.line_num
        gatherers = {name: _Gatherer(most) for name in names}
        while text := stream.read(_BLOCK):
            text += "" if text.endswith("\n") else stream.readline(_LINE_LIMIT)
            if layout == Layout():  # as `fit` writes it, which may be doing so now or have died in mid-row
                text, end, cut = text.rpartition("\n")
                text += end
                if cut.strip(" ,"):
                    faults.add("last row, which has no line end and may be cut short", "", repr(cut[:40]))
            columns = _by_arrow(text, layout, len(names)) or _by_cell(text, layout, names, line, faults)
            _gather(names, columns, gatherers, faults)
            line += text.count("\n")
        for name, gatherer in gatherers.items():
            if gatherer.low <= gatherer.high:
                logged.curves[name], thinned = gatherer.curve()
                logged.thinned.update([name] * thinned)
                logged.steady.update([name] * bool(gatherer.low == gatherer.high))
    logged.notes = [f"{path}: {note}" for note in faults.notes()]
    return logged


def _gather(names: list[str], columns: list[Column], gatherers: dict[str, _Gatherer], faults: _Faults) -> None:
    steps, stepped = columns[names.index("step")]
    stepped = stepped & np.isfinite(steps) & (steps >= 0) & (steps == np.floor(steps))
    stray = np.zeros_like(stepped)
    for number, (name, (values, present)) in enumerate(zip(names, columns, strict=True), 1):
        if name == "step" or not present.any():
            continue
        if not name:
            faults.add("number(s) under no name, or under one used twice", "", f"column {number}", present.sum())
            continue
        stray |= present & ~stepped
        usable = present & stepped & np.isfinite(values)
        if (odd := np.flatnonzero(present & stepped & ~usable)).size:
            faults.add("NaN or infinite value(s)", name, f"at step {steps[odd[0]]:.0f}", odd.size)
        if usable.any():
            gatherers[name].add(steps[usable], values[usable])
    if stray.any():
        first = steps[stray.argmax()]
        faults.add(
            "row(s) without a whole number for a step", "", "none" if np.isnan(first) else f"{first:g}", stray.sum()
        )


def _by_arrow(text: str, layout: Layout, width: int) -> list[Column] | None:
    """None unless every row is whole, and every cell a plain number or empty."""
    names = [str(number) for number in range(width)]
    mark = "," if layout.delimiter == ";" and "," in text else "."
    try:
        table = pyarrow.csv.read_csv(
            pyarrow.BufferReader(text.encode(errors="replace")),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=2**30, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pyarrow.float64()), null_values=[""], decimal_point=mark
            ),
        )
    except pyarrow.ArrowInvalid:
        return None
    return [(column.to_numpy(), column.is_valid().to_numpy()) for column in table.columns]


def _by_cell(text: str, layout: Layout, names: list[str], line: int, faults: _Faults) -> list[Column]:
    reader = csv.reader(io.StringIO(text), delimiter=layout.delimiter)
    rows = [(line + reader.line_num, row) for row in reader]
    marks = decimal_marks([row for _, row in rows], layout)
    values, present = np.full((len(names), len(rows)), np.nan), np.zeros((len(names), len(rows)), bool)
    for place, (number, row) in enumerate(rows):
        if any(map(str.strip, row[len(names) :])):  # the others may lie under the wrong names
            faults.add("row(s) with more cells than the header", "", f"line {number}")
            continue
        for column, cell in enumerate(row):
            if cell and (cell := cell.strip()):
                try:
                    values[column, place], present[column, place] = number_in(cell, marks[column]), True
                except ValueError:
                    where = f"{cell[:20]!r} on line {number}"
                    faults.add("cell(s) with no clear number", names[column] and f"{names[column]} has", where)
    return list(zip(values, present, strict=True))
