"""The protocols through which the PPO module, its DataModule and the episode callbacks meet."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from gymnasium import Space

from selftaught.rl.evaluation import Episodes
from selftaught.rl.policy import Policy
from selftaught.rl.recording import Recording


@runtime_checkable
class Actor(Protocol):
    """The module, as the DataModule sees it."""

    def acting(self) -> AbstractContextManager[Policy]:
        """The current policy, without dropout or gradients, at the precision that it trains in."""


class RolloutSource(Protocol):
    """The DataModule, as the module sees it."""

    observation_space: Space
    action_space: Space
    target_kl: float | None

    @property
    def has_checkpoint(self) -> bool: ...

    @property
    def budget_spent(self) -> float:
        """The share of the budget that was spent before the current rollout."""

    def feed_back(self, approx_kl: torch.Tensor | None) -> None:
        """Hear that the latest minibatch was trained on, and how far the policy had moved if `target_kl` is set."""


@runtime_checkable
class Episodic(Protocol):
    """The DataModule, as the episode callbacks see it."""

    @property
    def env_steps(self) -> int:
        """Taken for training so far, by all ranks."""

    @property
    def between_rollouts(self) -> bool:
        """Whether the latest rollout has been trained on in full."""

    @property
    def info_means(self) -> dict[str, float]:
        """The mean of each number in the latest rollout's infos."""

    def evaluate(self, episodes: int | None = None, max_steps: int | None = None) -> Episodes:
        """Play the validation seeds. Every rank takes part."""

    def record(self, path: Path, max_steps: int | None = None) -> Recording:
        """Write an episode as a GIF."""
