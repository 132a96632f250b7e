"""The default sampler: train most where the held-out loss is still falling.

The idea is ADO's (Jiang et al., arXiv 2410.11820): prefer topics whose loss can still be reduced. The departures:

- Progress is read from fixed held-out probes, not fitted to training losses, so memorising earns nothing.
- Only a new best counts. Noise that is forgotten and learned again earns nothing either.
- Weight stops growing once progress is clear. Progress follows weight, so weight in proportion to progress starves
  whichever topics fall behind first.
- A topic's weight fades after several passes over its data, because its probe also gains from the other topics.

Where rows are single examples, a run often reads its data many times and stops improving long before its end. There the
span of progress reaches back far enough to hold a real fall, and passes count against those over all the data.
Otherwise a model that has converged would turn to the noise that it had dropped.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from selftaught.errors import require_at_least, require_fraction
from selftaught.sampling.base import Sampler, Topic

_SPAN = 8  # progress is the fall in loss since an eighth of the run so far
_LEAST_FALL = 0.25  # of the whole fall since the first probe, which the span must hold where rows are examples
_PROBE_GROWTH = 1.1  # progress is measured in log time, so probes can thin out


class LearningProgress(Sampler):
    """Mixes topics within each batch, by their progress on held-out probes.

    Example::

        Mixture(train, val, sampler=LearningProgress())

    Args:
        probe_tokens: Held-out tokens of each topic in a probe of `Curriculum`.
        probe_budget: The most that probes may score, as a share of what is trained on.
        saturation: The share of the topics' mean progress that earns a full weight. Below it, weight falls with the
            square of progress.
        passes: The number of passes over a topic's data at which its weight is halved. In `Mixture`, it is
            multiplied by the passes over all the data, once those exceed one.
        floor: The share of rows that is spread evenly, so that no topic is dropped for good.
        probe_examples: Held-out examples of each source in a probe of `Mixture`.
    """

    hears = "losses"
    _ACCOUNTED = ("_sizes", "_total", "_first", "_history", "_preference")

    def __init__(
        self,
        probe_tokens: int = 512,
        probe_budget: float = 0.08,
        saturation: float = 0.4,
        passes: float = 6.0,
        floor: float = 0.01,
        probe_examples: int = 16,
    ) -> None:
        require_at_least(1, probe_tokens=probe_tokens, probe_examples=probe_examples)
        require_at_least(0.001, saturation=saturation, probe_budget=probe_budget, passes=passes)
        require_fraction(floor=floor)
        self.probe_tokens = probe_tokens
        self.probe_budget = probe_budget
        self.saturation = saturation
        self.passes = passes
        self.floor = floor
        self.probe_examples = probe_examples

    def start(self, topics: Sequence[Topic], context: int) -> None:
        super().start(topics, context)
        self._sizes = np.array([topic.size for topic in topics])
        self._total = int(self._sizes.sum())
        self._first = np.full(len(topics), np.nan)
        """Each topic's first probe loss. It stays NaN unless rows are examples."""
        self._history: list[tuple[int, np.ndarray]] = []
        """Units trained on at each probe, and each topic's best loss by then."""
        self._preference = np.ones(len(topics))

    def probe_rows_wanted(self) -> int:
        return self.probe_examples if self._probe_is_due(self.probe_examples) else 0

    def probe_tokens_wanted(self) -> int:
        return self.probe_tokens if self._probe_is_due(-(-self.probe_tokens // self.context)) else 0

    def _trained(self) -> int:
        return sum(self.rows.tolist()) * self.context

    def _probe_is_due(self, rows: int) -> bool:
        trained, last = self._trained(), self._history[-1][0] if self._history else 0
        cost = len(self.topics) * rows * self.context
        due = (trained - last) * self.probe_budget >= cost and trained >= last * _PROBE_GROWTH
        return due and len(self.topics) > 1

    def observe_probe(self, losses: np.ndarray) -> None:
        trained = self._trained()
        if not self._history and self.context == 1:
            self._first = losses
        self._history.append((trained, best := np.fmin(losses, self._history[-1][1]) if self._history else losses))
        least = _LEAST_FALL * np.nansum(self._first - best)
        while len(self._history) > 2 and self._history[1][0] <= trained / _SPAN:
            if np.nansum(self._history[1][1] - best) < least:
                break
            del self._history[0]
        self._prefer()

    def _prefer(self) -> None:
        progress = self._history[0][1] - self._history[-1][1] if self._history else np.zeros(len(self.topics))
        known = np.isfinite(progress)
        if known.any() and progress[known].max() > 0:
            typical = progress[known].mean()
            self._preference = np.minimum(1, np.where(known, progress, np.inf) / (self.saturation * typical)) ** 2
        else:
            self._preference = np.ones(len(self.topics))

    def weights(self) -> np.ndarray:
        passes = self.rows * self.context / self._sizes
        if self.context == 1:
            passes /= max(1, self._trained() / self._total)
        preference = self._preference / (1 + (passes / self.passes) ** 4)
        return (1 - self.floor) * preference / preference.sum() + self.floor / len(self.topics)

    def state_dict(self) -> dict[str, Any]:
        history = [(units, self.by_name(best)) for units, best in self._history]
        return super().state_dict() | {"history": history, "first": self.by_name(self._first)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._first = self.in_order(state.get("first", {}), np.nan)
        self._history = [(units, self.in_order(best, np.nan)) for units, best in state["history"]]
        self._prefer()
