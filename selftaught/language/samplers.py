"""Samplers choose the topic of each row. Every rank runs the same one on the same losses."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

MASTERY_LOSS = 1.3
_LOSS_MEMORY = 0.9


class TopicFacts(NamedTuple):
    name: str
    level: int
    tokens: int
    """Training tokens."""


class Sampler(ABC):
    """Draws each row's topic by `weights`. A subclass may also ask for probes: losses on fixed held-out windows."""

    def start(self, topics: Sequence[TopicFacts], context: int) -> None:
        """Set up for `topics`, in which each row is `context` tokens."""
        self.topics = list(topics)
        self.context = context
        self.steps = 0
        self.rows = np.zeros(len(topics), np.int64)
        """Rows drawn from each topic."""
        self.losses = np.full(len(topics), np.nan)
        """Each topic's running training loss; NaN until it is first drawn."""

    def begin_run(self) -> None:  # noqa: B027
        """Runs after `start` in a new run only, where a resumed one has `load_state_dict`."""

    @abstractmethod
    def weights(self) -> np.ndarray:
        """Each topic's probability."""

    def draw(self, rows: int, rng: np.random.Generator) -> np.ndarray:
        """The topics of one optimiser step's rows. Systematic sampling keeps each step's mix close to the weights."""
        edges = np.cumsum(self.weights())
        points = (rng.random() + np.arange(rows)) / rows * edges[-1]
        return rng.permutation(np.minimum(edges.searchsorted(points, side="right"), len(edges) - 1))

    def observe(self, topics: np.ndarray, losses: np.ndarray) -> None:
        """Hear one step's fresh rows, from all ranks: each row's topic and mean loss."""
        self.steps += 1
        counts = np.bincount(topics, minlength=len(self.topics))
        self.rows += counts
        drawn = counts > 0
        means = np.bincount(topics, losses, len(self.topics))[drawn] / counts[drawn]
        before = self.losses[drawn]
        self.losses[drawn] = np.where(np.isnan(before), means, _LOSS_MEMORY * before + (1 - _LOSS_MEMORY) * means)

    def probe_tokens_wanted(self) -> int:
        """Held-out tokens of each topic to score before the next step; 0 for no probe."""
        return 0

    def observe_probe(self, losses: np.ndarray) -> None:  # noqa: B027
        """Hear each topic's mean loss on its probe; NaN for a topic with no held-out text."""

    def statistics(self) -> dict[str, float]:
        """`level` is the mean difficulty drawn, and `mastered` counts topics under the original's mastery loss."""
        level = float(self.weights() @ [topic.level for topic in self.topics])
        return {"level": level, "mastered": int((self.losses < MASTERY_LOSS).sum())}

    def state_dict(self) -> dict[str, Any]:
        """Tensors and primitives, with topics by name so that a library can grow."""
        return {"steps": self.steps, "rows": self.by_name(self.rows), "losses": self.by_name(self.losses)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self.rows = self.in_order(state["rows"], 0)
        self.losses = self.in_order(state["losses"], np.nan)

    def by_name(self, values: np.ndarray) -> dict[str, Any]:
        return {topic.name: value for topic, value in zip(self.topics, values.tolist(), strict=True)}

    def in_order(self, values: dict[str, Any], default: float) -> np.ndarray:
        return np.array([values.get(topic.name, default) for topic in self.topics])


class Uniform(Sampler):
    """Every topic equally often, whatever its size."""

    def weights(self) -> np.ndarray:
        return np.full(len(self.topics), 1 / len(self.topics))


class Proportional(Sampler):
    """Each topic in proportion to its size, as if the library were shuffled whole."""

    def weights(self) -> np.ndarray:
        sizes = np.array([topic.tokens for topic in self.topics])
        return sizes / sizes.sum()
