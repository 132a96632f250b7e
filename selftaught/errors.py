"""The errors that the command line reports without a traceback."""

import math


class UserError(ValueError):
    """A mistake in a setting or an input file. The message names the cause and the remedy."""


class DivergenceError(RuntimeError):
    """Training produced a non-finite loss or weight."""


class WorkerError(RuntimeError):
    """A worker process failed. The message holds its traceback or its exit status."""


def require_at_least(minimum: float, **settings: float | None) -> None:
    """Refuse, by name, each setting that is below `minimum` or not finite. `None` passes."""
    for name, value in settings.items():
        if value is not None and not minimum <= value < math.inf:
            raise UserError(f"{name} is {value}; set it to a number of at least {minimum}.")


def require_fraction(**settings: float | None) -> None:
    """Refuse, by name, each setting outside [0, 1]. `None` passes."""
    for name, value in settings.items():
        if value is not None and not 0 <= value <= 1:
            raise UserError(f"{name} is {value}; set it to a number from 0 to 1.")
