"""The default sampler: train most where the held-out loss is still falling.

If a topic's loss follows a power law in its tokens, the mean loss over topics is lowest when each topic's share is
proportional to its fall in loss per doubling of training. That is ADO's preference (Jiang et al., arXiv 2410.11820).
This departs from ADO in three ways:

- The fall is read from fixed held-out probes, not fitted to training losses, so memorising earns nothing.
- Only a new best counts. Noise that is forgotten and learned again earns nothing either.
- A topic's preference fades with each pass over its text, because its probe also gains from the other topics.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from selftaught.errors import UserError, require_at_least, require_fraction
from selftaught.language.samplers import Sampler, TopicFacts

_PROBE_GROWTH = 1.1  # progress is measured in log time, so probes can thin out


class LearningProgress(Sampler):
    """Mixes topics within each batch, by their progress on held-out probes.

    Args:
        probe_tokens: Held-out tokens of each topic in a probe.
        probe_budget: The most tokens that probes may score, as a share of the tokens trained on.
        sharpness: The power of progress in a topic's weight. 0 ignores progress.
        passes: The number of passes over a topic's text at which its weight is halved.
        floor: The share of rows that is spread evenly, so that no topic is dropped for good.
    """

    def __init__(
        self,
        probe_tokens: int = 512,
        probe_budget: float = 0.08,
        sharpness: float = 1.0,
        passes: float = 4.0,
        floor: float = 0.02,
    ) -> None:
        require_at_least(1, probe_tokens=probe_tokens)
        require_at_least(0, sharpness=sharpness, probe_budget=probe_budget, passes=passes)
        require_fraction(floor=floor)
        if passes == 0:
            raise UserError("passes is 0; set it above 0.")
        self.probe_tokens = probe_tokens
        self.probe_budget = probe_budget
        self.sharpness = sharpness
        self.passes = passes
        self.floor = floor

    def start(self, topics: Sequence[TopicFacts], context: int) -> None:
        super().start(topics, context)
        self._sizes = np.array([topic.tokens for topic in topics])
        self._history: list[tuple[int, np.ndarray]] = []
        """Tokens trained at each probe, and each topic's best loss by then."""
        self._preference = np.ones(len(topics))

    def probe_tokens_wanted(self) -> int:
        trained, last = int(self.rows.sum()) * self.context, self._history[-1][0] if self._history else 0
        cost = len(self.topics) * -(-self.probe_tokens // self.context) * self.context
        due = (trained - last) * self.probe_budget >= cost and trained >= last * _PROBE_GROWTH
        return self.probe_tokens if due and len(self.topics) > 1 else 0

    def observe_probe(self, losses: np.ndarray) -> None:
        trained = int(self.rows.sum()) * self.context
        self._history.append((trained, np.fmin(losses, self._history[-1][1]) if self._history else losses))
        while len(self._history) > 2 and self._history[1][0] <= trained / 2:
            del self._history[0]
        self._prefer()

    def _prefer(self) -> None:
        progress = self._history[0][1] - self._history[-1][1] if self._history else np.zeros(len(self.topics))
        known = np.isfinite(progress)
        if known.any() and progress[known].max() > 0:
            typical = progress[known].mean()
            self._preference = (np.where(known, progress, typical) / typical) ** self.sharpness
        else:
            self._preference = np.ones(len(self.topics))

    def weights(self) -> np.ndarray:
        passes = self.rows * self.context / self._sizes
        preference = self._preference / (1 + (passes / self.passes) ** 2)
        return (1 - self.floor) * preference / preference.sum() + self.floor / len(self.topics)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"history": [(tokens, self.by_name(best)) for tokens, best in self._history]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._history = [(tokens, self.in_order(best, np.nan)) for tokens, best in state["history"]]
        self._prefer()
