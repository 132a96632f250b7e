"""Progress on a terminal or in a log file, and text that is safe to print."""

import re
import sys
import time
from collections import deque
from datetime import timedelta
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column

_LINE_INTERVAL = 10.0
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a sample or a file name cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class Meter:
    """Progress and time left: a live bar on a terminal, a line every ten seconds anywhere else."""

    def __init__(self, title: str, start: float = 0.0) -> None:
        self.title = title
        self._printed = time.monotonic()
        self._began = self._printed
        self._marks = deque([(self._began, start)])
        console = Console(stderr=True)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=console,
            expand=True,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task(title, total=None, detail="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def _seconds_left(self, now: float, done: float) -> float | None:
        """By the pace of the later half of the time so far, since a start that fills caches says little."""
        marks = self._marks
        if done > marks[-1][1] and now - marks[-1][0] > (now - self._began) / 100:
            marks.append((now, done))
        while len(marks) > 2 and marks[1][0] < (self._began + now) / 2:
            marks.popleft()
        then, before = marks[0]
        return (now - then) * max(0.0, 1 - done) / (done - before) if done > before else None

    def update(self, done: float | None, detail: str = "", at_once: bool = False) -> None:
        """`done` is the share of the work finished, or None when there is no known end. `at_once` waits for no turn."""
        now = time.monotonic()
        if done is not None and (left := self._seconds_left(now, done)) is not None:
            detail = f"{timedelta(seconds=round(left))} left  {detail}"
        if not self._bar.disable:
            self._bar.update(self._task, completed=done or 0, total=None if done is None else 1, detail=detail)
        elif at_once or now - self._printed >= _LINE_INTERVAL:
            self._printed = now
            share = "" if done is None else f" {done:4.0%}"
            print(f"{self.title}{share}  {detail}".rstrip(), file=sys.stderr, flush=True)
