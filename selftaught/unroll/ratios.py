"""What paired times say. A gain is the logarithm of the baseline's time over the candidate's."""

import math
from typing import NamedTuple

import numpy as np

LEAST_GAIN = 0.005
"""Two copies of one executable can differ by this much for good, through where they lie in memory."""
_RESAMPLES = 2000


class Verdict(NamedTuple):
    """A median gain, its 95% interval, and the noise floor. An estimate has no width."""

    gain: float
    low: float
    high: float
    floor: float = LEAST_GAIN

    @property
    def clear(self) -> bool:
        return self.low > 0 and self.gain > self.floor

    def describe(self, modelled: bool) -> str:
        if modelled:
            return f"{math.exp(self.gain):.3f}× (modelled by llvm-mca, less a size penalty; not timed)"
        gain, low, high = map(math.exp, self[:3])
        return f"{gain:.3f}× (95% interval {low:.3f} to {high:.3f}; noise floor {math.expm1(self.floor):.1%})"


def gains_of(times: list[list[float]], column: int = 1) -> np.ndarray:
    """Each round's gain of a column over the first."""
    return np.log([row[0] / row[column] for row in times])


def _medians(gains: np.ndarray, size: int) -> np.ndarray:
    return np.median(np.random.default_rng(0).choice(gains, (_RESAMPLES, size)), axis=1)


def noise_floor(own_gains: np.ndarray, pairs: int) -> float:
    """From a program's gains over itself: the size that a median of so many pairs stays under 19 times in 20."""
    return max(LEAST_GAIN, float(np.percentile(np.abs(_medians(own_gains, pairs)), 95)))


def verdict_of(gains: np.ndarray, own_gains: np.ndarray) -> Verdict:
    low, high = np.percentile(_medians(gains, len(gains)), [2.5, 97.5]).tolist()
    return Verdict(float(np.median(gains)), low, high, noise_floor(own_gains, len(gains)))
