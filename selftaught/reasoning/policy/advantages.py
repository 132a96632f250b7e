"""From a rollout's rewards to an advantage for each answer token. Rewards come with the last token, undiscounted."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from selftaught.reasoning.policy.generation import Completion


class Rewarded(NamedTuple):
    """One task's answers."""

    kind: str
    prompt: list[int]
    completions: list[Completion]
    rewards: list[float]

    def per_token(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        return np.repeat(np.asarray(values, float), [len(each.tokens) for each in self.completions])


def differ(rewards: Sequence[float] | np.ndarray) -> bool:
    return bool(np.ptp(rewards) > 1e-9)


def _centred(values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Exactly zero for equal values, whose rounding residue a small deviation would otherwise blow up."""
    values = np.asarray(values, float)
    return values - values.mean() if differ(values) else np.zeros_like(values)


def _whitened(parts: list[np.ndarray]) -> list[np.ndarray]:
    centred = _centred(np.concatenate(parts))
    variance = (centred**2).sum() / max(1, len(centred) - 1)
    return np.split(centred / np.sqrt(variance + 1e-8), np.cumsum([len(part) for part in parts])[:-1])


def task_relative(rollout: Sequence[Rewarded]) -> list[np.ndarray]:
    """AZR's REINFORCE++: whitened over the tokens of each task type and role, so longer answers weigh more."""
    places = defaultdict(list)
    for place, group in enumerate(rollout):
        places[group.kind].append(place)
    advantages: dict[int, np.ndarray] = {}
    for same in places.values():
        advantages |= dict(zip(same, _whitened([rollout[n].per_token(rollout[n].rewards) for n in same]), strict=True))
    return [advantages[place] for place in range(len(rollout))]


def grpo(rollout: Sequence[Rewarded]) -> list[np.ndarray]:
    return [each.per_token(_centred(each.rewards) / (np.std(each.rewards, ddof=1) + 1e-6)) for each in rollout]


def dr_grpo(rollout: Sequence[Rewarded]) -> list[np.ndarray]:
    """Without GRPO's division by the deviation, which favours tasks that are nearly always or never solved."""
    return [each.per_token(_centred(each.rewards)) for each in rollout]


def rloo(rollout: Sequence[Rewarded]) -> list[np.ndarray]:
    """A reward less the mean of the others in its group."""
    return [each.per_token(_centred(each.rewards) * len(each.rewards) / (len(each.rewards) - 1)) for each in rollout]


def gae(
    rollout: Sequence[Rewarded], values: Sequence[np.ndarray], gae_lambda: float
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Advantages, whitened over the rollout's tokens, and the returns that the critic learns."""
    advantages = []
    for group, own in zip(rollout, values, strict=True):
        estimates, end = np.empty(len(own)), 0
        for completion, reward in zip(group.completions, group.rewards, strict=True):
            start, end = end, end + len(completion.tokens)
            following, running = reward, 0.0
            for place in reversed(range(start, end)):
                estimates[place] = running = following - own[place] + gae_lambda * running
                following = own[place]
        advantages.append(estimates)
    return _whitened(advantages), [each + own for each, own in zip(advantages, values, strict=True)]
