"""What callbacks and modules may ask of a DataModule, whatever its workload."""

from pathlib import Path
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class Budgeted(Protocol):
    """A DataModule that decides when the run is over."""

    @property
    def progress(self) -> float | None:
        """The share of the budget spent, from 0 to 1, or None for a run without an end."""

    @property
    def finished(self) -> bool:
        """Whether the last batch has been handed out. Ranks must agree on it."""


@runtime_checkable
class Counted(Protocol):
    """A DataModule that counts its experience in a unit of its own."""

    @property
    def consumed(self) -> dict[str, int]:
        """Totals since the run began, over all ranks, by unit: `{"tokens": 4096}`."""


@runtime_checkable
class Placed(Protocol):
    """A DataModule whose charts have another axis than the first unit that it counts."""

    @property
    def position(self) -> dict[str, float]:
        """The axis's name, and where the run is on it."""


@runtime_checkable
class Downloads(Protocol):
    """A module that needs files from the network."""

    def download(self) -> None:
        """Put them in the cache."""


@runtime_checkable
class Layered(Protocol):
    """A module whose network may be too large for one rank. Only the first rank's `configure_model` gets memory."""

    def layers_to_shard(self) -> list[Any]:
        """The modules to gather one at a time. Every pass must call each of them, in the same order on all ranks."""


@runtime_checkable
class KeepsRun(Protocol):
    """The callback that knows the run's directory."""

    run_dir: Path

    def claim(self, trainer: Any) -> None:
        """Lock it for this `fit`."""

    def keep_best(self, trainer: Any, monitor: str) -> None:
        """Keep the checkpoint with the highest `monitor`, unless the user has chosen another best."""


@runtime_checkable
class HasMilestones(Protocol):
    """A DataModule with moments whose checkpoints are kept for good."""

    MILESTONES: str
    """A glob that matches their files."""

    @property
    def milestone(self) -> str | None:
        """The checkpoint's name, if the step that has just ended is such a moment. Ranks must agree on it."""


@runtime_checkable
class ShowsActivity(Protocol):
    """A progress display that can say what happens between batches."""

    def show_activity(self, activity: str, share: float | None) -> None: ...


@runtime_checkable
class Fingerprinted(Protocol):
    """A DataModule or an environment that can tell whether what it reads has changed."""

    def input_digests(self) -> dict[str, str]:
        """A digest of each input's content, by a name that a user would know it by."""


@runtime_checkable
class Validated(Protocol):
    """A DataModule whose validation may change in the middle of a run."""

    def validated_by(self) -> str:
        """Equal as long as two validations' scores can be compared."""
