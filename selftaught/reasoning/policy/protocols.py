"""Where the RLVR module and its DataModule meet."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from selftaught.reasoning.policy.advantages import Rewarded
from selftaught.reasoning.policy.generation import Completion, Request
from selftaught.reasoning.policy.model import Policy
from selftaught.reasoning.policy.objective import Group


@runtime_checkable
class Samples(Protocol):
    def generate(self, requests: Sequence[Request], report: Callable[[float], None]) -> list[list[Completion]]:
        """Sample from the current weights."""


class Reasoner(Samples, Protocol):
    policy: Policy

    @property
    def fewest_samples(self) -> int:
        """For each task, that the estimator needs."""

    def estimate(self, rollout: Sequence[Rewarded], temperature: float, top_p: float = 1.0) -> list[Group]:
        """Advantages for a whole rollout, without the groups that can teach nothing. All ranks call it alike."""


class AnswerSource(Protocol):
    @property
    def has_checkpoint(self) -> bool: ...

    @property
    def total_steps(self) -> int | None: ...

    @property
    def progress(self) -> float | None: ...

    def feed_back(self) -> None:
        """Called once in each training step."""
