"""Bayesian search: a Gaussian belief about what each factor does to each loop, which starts from the policy's view.

The belief takes the loops' effects to add up, so one measurement teaches it about all of them. They need not add up,
so it only proposes: what wins is a whole choice that was measured.
"""

from collections.abc import Mapping

import numpy as np

from selftaught.unroll.source import FACTORS
from selftaught.unroll.subject import Choice, Subject

_SPREAD = 0.15
"""The prior deviation of a factor's effect on a loop that is the whole program."""
_TRUST = 0.02
"""The prior gain for each nat by which the policy prefers a factor to the compiler's default."""
_REACH = 2.0
"""The doublings of a factor over which its effect is alike."""
_MISFIT = 0.01
"""What the sum misses, such as the alignment of one loop moving with the size of another."""
_WORST = -0.25
"""Losses beyond this are all the same to the search, and would swamp the small differences."""
_DRAWS = 256


class Belief:
    def __init__(self, subject: Subject, log_probs: np.ndarray) -> None:
        self.loops = len(subject.loops)
        # A share of instructions only hints at a share of time.
        weights = np.sqrt([loop.share for loop in subject.loops])
        doublings = np.log2(FACTORS[1:])
        alike = np.exp(-np.abs(doublings[:, None] - doublings) / _REACH)
        self.covariance = np.kron(np.diag((_SPREAD * weights) ** 2), alike)
        self.mean = (_TRUST * weights[:, None] * (log_probs[:, 1:] - log_probs[:, :1]).clip(-4, 4)).ravel()
        self.noise = _MISFIT**2 + (subject.noise_floor / 2) ** 2

    def _design(self, choices: np.ndarray) -> np.ndarray:
        return np.eye(len(FACTORS))[choices][:, :, 1:].reshape(len(choices), -1)

    def propose(self, gains: Mapping[Choice, float], rng: np.random.Generator) -> Choice | None:
        """The untried choice with the greatest expected improvement, if there is one."""
        design, found = self._design(np.array(list(gains))), np.maximum(list(gains.values()), _WORST)
        covariance = np.linalg.inv(np.linalg.inv(self.covariance) + design.T @ design / self.noise)
        mean = self.mean + covariance @ design.T @ (found - design @ self.mean) / self.noise
        draws = mean + rng.standard_normal((_DRAWS, len(mean))) @ np.linalg.cholesky(covariance).T
        effects = np.pad(draws.reshape(_DRAWS, self.loops, -1), ((0, 0), (0, 0), (1, 0)))
        # The best choice under each draw, and as many that differ from one of those in one loop.
        best = effects.argmax(2)
        near = best.copy()
        near[np.arange(_DRAWS), rng.integers(self.loops, size=_DRAWS)] = rng.integers(len(FACTORS), size=_DRAWS)
        untried = sorted({tuple(each) for each in [*best.tolist(), *near.tolist()] if any(each)} - gains.keys())
        if not untried:
            return None
        outcomes = draws @ self._design(np.array(untried)).T
        outcomes += _MISFIT * rng.standard_normal((_DRAWS, 1))
        improvement = np.maximum(outcomes - max(0.0, (design @ mean).max()), 0).mean(0)
        return untried[int(np.argmax(improvement + 1e-6 * outcomes.mean(0)))]
