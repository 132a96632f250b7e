"""What a workload can show a tracker, besides numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[str | float | None]]


Exhibit = Table | Path
"""A path names a GIF."""


@runtime_checkable
class Exhibitor(Protocol):
    """A module or a DataModule with something to show."""

    def exhibits(self, scratch: Path) -> dict[str, Exhibit]:
        """Every rank calls this between two steps, and the first rank's answer counts. It must not change the run."""
