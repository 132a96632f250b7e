"""The mean of a variant's seeds along a curve, and its 95% interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from selftaught.report.curves import Curve


class Band(NamedTuple):
    across: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    complete: np.ndarray
    """Where every seed has a value."""


def spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean and Student's interval over the first axis, without the NaNs. One value has NaN for its interval."""
    with np.errstate(all="ignore"):
        count = np.isfinite(values).sum(0)
        mean = np.nansum(values, 0) / count
        error = np.sqrt(np.nansum((values - mean) ** 2, 0) / (count - 1) / count)
        half = stdtrit(count - 1, 0.975) * error
        return mean, mean - half, mean + half


def band(seeds: Sequence[Curve]) -> Band:
    """Each seed is interpolated to common places, but never beyond its own first and last."""
    if len(seeds) == 1:
        across, values = seeds[0].steps, seeds[0].values[None]
    else:
        across = _places(seeds)
        values = np.array([np.interp(across, *curve, left=np.nan, right=np.nan) for curve in seeds])
    return Band(across, *spread(values), np.isfinite(values).all(0))


def _places(seeds: Sequence[Curve]) -> np.ndarray:
    """Those of the seed that logged least often, since a guess between its points would pass for a spread."""
    places = [curve.steps[[0, -1]] for curve in seeds]
    first, last = np.inf, -np.inf
    for steps in sorted((curve.steps for curve in seeds), key=lambda each: -np.ptp(each) / max(1, len(each) - 1)):
        places.append(steps[(steps < first) | (steps > last)])
        first, last = min(first, steps[0]), max(last, steps[-1])
    return np.unique(np.concatenate(places))
