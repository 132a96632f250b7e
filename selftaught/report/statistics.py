"""Student's 95% intervals over seeds, and where a learning curve reaches a value."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

Points = tuple[np.ndarray, np.ndarray]
"""A curve: the budget spent, in rising order, and the metric there."""


class Estimate(NamedTuple):
    """A mean and its 95% interval. No values give no mean, and one gives no interval."""

    size: int
    mean: float | None = None
    low: float | None = None
    high: float | None = None

    @property
    def clear(self) -> bool:
        """Whether the interval leaves out zero. Two equal values say too little: two coins often fall alike."""
        if self.low is None or self.high is None or (self.size == 2 and self.low == self.high):
            return False
        return self.low > 0 or self.high < 0


def estimate(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(len(values), *values)
    if min(values) == max(values):  # rounding would give them a spread
        return Estimate(len(values), *[values[0]] * 3)
    with np.errstate(over="ignore", invalid="ignore"):
        mean = float(np.mean(values))
        half = float(stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values)))
    return Estimate(len(values), *(each if math.isfinite(each) else None for each in (mean, mean - half, mean + half)))


def paired_difference(values: Mapping[int, float], baseline: Mapping[int, float]) -> Estimate:
    """Over the seeds that both have."""
    return estimate([value - baseline[seed] for seed, value in values.items() if seed in baseline])


def mean_curve(curves: Sequence[Points]) -> Points:
    """From where all have begun. One that ends early keeps its last value."""
    budgets = np.unique(np.concatenate([spent for spent, _ in curves]))
    budgets = budgets[budgets >= max(spent[0] for spent, _ in curves)]
    return budgets, np.mean([np.interp(budgets, *curve) for curve in curves], axis=0)


def budget_to_reach(curve: Points, target: float, higher_is_better: bool) -> float | None:
    """Where the curve first gets as good as `target`, linear between its points. None if it never does."""
    spent, values = curve
    margins = (values - target) * (1 if higher_is_better else -1)
    if not (reached := margins >= -1e-12 * abs(target)).any():
        return None
    last = int(reached.argmax())
    around = slice(max(last - 1, 0), last + 1)
    return float(np.interp(0, margins[around], spent[around]))
