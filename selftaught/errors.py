"""The errors that the command line reports without a traceback."""

import difflib
import errno
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_WRITE_REMEDIES = {
    errno.ENOSPC: "Free some space on that disk.",
    errno.EDQUOT: "Free some space, or ask for a larger quota.",
    errno.EFBIG: "The file system or `ulimit -f` limits the size of a file.",
    errno.EROFS: "Choose a folder that can be written.",
    errno.EACCES: "Choose a folder that can be written.",
    errno.EISDIR: "A folder has that name.",
    errno.ENOTDIR: "A file stands where one of its folders should be.",
}


class UserError(ValueError):
    """A mistake in a setting or an input file. The message names the cause and the remedy."""


class InterruptionError(UserError):
    """Something that the run depends on has failed between two steps, and the run is saved before it stops.

    Every rank must raise it, with the DataModule's state as it was after the last step.
    """


class DivergenceError(RuntimeError):
    """Training produced a non-finite loss or weight."""


class WorkerError(RuntimeError):
    """A worker process failed. The message holds its traceback or its exit status."""


class SaveError(RuntimeError):
    """A file could not be written. Where it is a checkpoint, those before it are untouched."""


class WriteError(OSError, SaveError):
    """The system refused a write. It is still an `OSError`, for the caches that can do without their entry."""

    def __str__(self) -> str:
        remedy = _WRITE_REMEDIES.get(self.errno or 0, "")
        return f"Cannot write {self.filename}: {self.strerror}. {remedy}".rstrip()


@contextmanager
def explained(what: str, *kinds: type[Exception], remedy: str = "") -> Iterator[None]:
    """Turn an error of these kinds, by default the operating system's, into a `UserError`: "what: why. remedy"."""
    kinds = kinds or (OSError,)
    try:
        yield
    except kinds as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip()
        raise UserError(f"{what}: {reason}{'.' * (not reason.endswith(('.', '?')))} {remedy}".rstrip()) from error


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that suggests the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def listed(names: Iterable[str], most: int = 10) -> str:
    names = list(names)
    return ", ".join(names[:most]) + ", ..." * (len(names) > most)


def require_at_least(minimum: float, **settings: float | None) -> None:
    """Refuse, by name, each setting that is below `minimum` or not finite. `None` passes."""
    for name, value in settings.items():
        if value is not None and not minimum <= value < math.inf:
            raise UserError(f"{name} is {value}; set it to a number of at least {minimum}.")


def require_betas(betas: tuple[float, float]) -> None:
    if not all(0 <= beta < 1 for beta in betas):
        raise UserError(f"betas is {list(betas)}; each must be at least 0 and below 1.")


def require_fraction(**settings: float | None) -> None:
    """Refuse, by name, each setting outside [0, 1]. `None` passes."""
    for name, value in settings.items():
        if value is not None and not 0 <= value <= 1:
            raise UserError(f"{name} is {value}; set it to a number from 0 to 1.")
