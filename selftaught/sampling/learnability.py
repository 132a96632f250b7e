"""Train most on what the policy sometimes gets right and sometimes wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from selftaught.errors import require_fraction
from selftaught.sampling.base import Draws, Sampler, Topic
from selftaught.sampling.columns import Matched, stored, stored_names


class Learnability(Sampler):
    """Prefers the choices whose rewards differ most from one attempt to the next, for what they cost.

    Example::

        Prompts("train.jsonl", group_field="task", sampler=Learnability())

    Args:
        floor: The share of draws that is spread evenly, so that no choice is dropped for good.
    """

    hears = "rewards"
    _ACCOUNTED = ("_spread",)

    def __init__(self, floor: float = 0.05) -> None:
        require_fraction(floor=floor)
        self.floor = floor

    def start(self, topics: Sequence[Topic], context: int) -> None:
        super().start(topics, context)
        self._spread = np.full(len(topics), np.nan)

    def observe_draws(self, draws: Draws) -> None:
        super().observe_draws(draws)
        for topic, rewards in zip(draws.topics, draws.rewards, strict=True):
            before, spread = self._spread[topic], np.std(rewards)
            self._spread[topic] = spread if np.isnan(before) else 0.8 * before + 0.2 * spread

    def weights(self) -> np.ndarray:
        best = np.fmax.reduce(self._spread)
        if not best > 0:
            return np.full(len(self.topics), 1 / len(self.topics))
        scores = np.where(np.isnan(self._spread), best, self._spread)
        return (1 - self.floor) * scores / scores.sum() + self.floor / len(scores)

    def state_dict(self) -> dict[str, Any]:
        names = stored_names([topic.name for topic in self.topics])
        return super().state_dict() | {"names": names, "spread": stored(self._spread)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._spread = Matched(state["names"], [topic.name for topic in self.topics])(state["spread"], np.nan)
