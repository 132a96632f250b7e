"""Taking a directory for a run: whose it is, its lock, and what an earlier run has left in it."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from selftaught.errors import UserError, explained, listed
from selftaught.files.aside import set_aside
from selftaught.files.locks import Lock
from selftaught.files.text import read_text
from selftaught.run import checkpoints, settings

log = logging.getLogger(__name__)
METRICS, BRANCH, PARENT = "metrics.csv", "branch.json", "parent.yaml"
_RESULTS = ("test.json", "test-[0-9].json", "test-[0-9]*[0-9].json")
_OUTCOMES = (METRICS, BRANCH, PARENT, *_RESULTS, "checkpoints/best.ckpt")
_NEEDED = (settings.FILE, *_OUTCOMES, "checkpoints/last.ckpt", "checkpoints/step-*.ckpt")


class Directory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = checkpoints.CheckpointFolder(path)
        self._lock = Lock(path / ".lock")
        self._held = False

    def _matching(self, globs: Iterable[str]) -> list[Path]:
        return [path for glob in globs for path in sorted(self.path.glob(glob))]

    def _names(self, paths: Iterable[Path]) -> str:
        return listed(str(path.relative_to(self.path)) for path in paths)

    def require_ours(self, data: object = None) -> None:
        """Refuse a folder that no run has used, if it holds files under the names that this run will write."""
        if self._lock.path.exists():
            return
        needed = self._matching([*_NEEDED, *getattr(data, "RUN_FILES", ())])
        # A script may score its starting weights before it trains.
        taken = [path for path in needed if _tested_step(path, recorded=True) is None]
        if taken and not self._shows_a_run():
            raise UserError(
                f"{self.path} is not a run directory, and its {self._names(taken)} would be lost. Choose another."
            )

    def _shows_a_run(self) -> bool:
        """Even a copy without the lock file does."""
        for path in self.checkpoints.candidates():
            with suppress(UserError):
                if checkpoints.HEADER in checkpoints.load(path):
                    return True
        return self.checkpoints.path.is_dir() and settings.is_as_written(self.path)

    def claim(self, data: object = None) -> None:
        """Make the directory and hold it until `release` or the end of this process, however that comes."""
        if self._held:
            return
        self.require_ours(data)
        with explained(f"Cannot use {self.path} as a run directory"):
            self.checkpoints.path.mkdir(parents=True, exist_ok=True)
            if not self._lock.acquire(seconds=2):
                raise UserError(f"Another job is training in {self.path}. Stop it, or choose another directory.")
        self._held = True

    def release(self) -> None:
        self._lock.release()
        self._held = False

    def clear(self, data: object = None) -> None:
        """Without a checkpoint a run starts again, and what an earlier one found must not pass for its own."""
        if self.checkpoints.candidates():
            return
        milestones = [f"checkpoints/{glob}"] if (glob := getattr(data, "MILESTONES", None)) else []
        if not (left := [path for path in self._matching([*_OUTCOMES, *milestones]) if _has_content(path)]):
            return
        log.warning(
            "%s holds no checkpoint to resume, so the run starts again. What it held is kept as %s.",
            *(self.path, self._names([set_aside(path) for path in left])),
        )

    def set_aside_results(self, after: int) -> None:
        if later := [path for path in self._matching(_RESULTS) if (_tested_step(path) or 0) > after]:
            log.warning("The tests of later steps are kept as %s.", self._names([set_aside(path) for path in later]))


def _tested_step(path: Path, recorded: bool = False) -> int | None:
    """Of a file that `test` wrote. `recorded` asks for one that says what was scored, as no file of a user's would."""
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        result = json.loads(read_text(path)) if path.match("test*.json") else {}
        return int(result["step"]) if "scored" in result or not recorded else None
    return None


def _has_content(path: Path) -> bool:
    """A test of the starting weights owes nothing to an earlier run."""
    return path.stat().st_size > len("step\n") if path.name == METRICS else _tested_step(path) != 0
