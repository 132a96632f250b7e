"""Train most on what the policy sometimes gets right and sometimes wrong, and is still getting better at.

The idea is that of LILO and of Sampling for Learnability, which score a success rate p by p(1 - p). The departures:

- The score is how far a draw's best reward lies above its mean. That suits any rewards, and leans towards the hard
  side, since what is mostly right already has little left to gain.
- A score begins at the mean of all choices' and returns there as its evidence ages, so bad luck starves nothing.
- What is untried counts as better than the mean. Coming back to a prompt too soon teaches that prompt alone.
- Rewards that differ by guessing look as learnable as any. So weight fades while a choice's mean reward stands still.
- Weight falls with the square root of a draw's cost, as in Neyman's allocation. Cost itself would hand the run to
  whatever is shortest.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from selftaught.errors import require_at_least, require_fraction
from selftaught.sampling.base import Draws, Sampler, Topic, names_of
from selftaught.sampling.columns import Matched, stored, stored_names

_PRIOR = 12  # attempts that the mean of all choices counts as
_MEMORY = 16  # attempts, for each member of a choice
_MOST_MEMBERS = 8
_PROGRESS = 0.7  # the change in mean reward, in standard deviations, that earns a full weight
_DOUBT = 0.7
_STALLED = 0.05  # the weight that is left without any
_OVERHEAD = 0.1  # of the mean cost, added to each, so that nothing is free
_RECENT = 512  # gaps, among which an outlier is told
_COLUMNS = ("draws", "evidence", "gap", "cost", "mean", "recent_mean", "variance", "progress")


class Learnability(Sampler):
    """Prefers the choices whose rewards differ between attempts and are still changing, for what they cost.

    Example::

        Prompts("train.jsonl", group_field="task", sampler=Learnability())

    Args:
        floor: The share of draws that is spread evenly, so that no choice is dropped for good.
        optimism: How many times the mean score a choice has until it is first tried. Lower it to come back sooner to
            those that proved learnable.
        cost_power: A choice's weight is divided by the cost of a draw, such as its sampled tokens, to this power. 0
            ignores cost.
    """

    hears = "rewards"
    _ACCOUNTED = ("_known", "_members", "_clock", "_gaps", "_hearing")

    def __init__(self, floor: float = 0.05, optimism: float = 4.0, cost_power: float = 0.5) -> None:
        require_fraction(floor=floor, cost_power=cost_power)
        require_at_least(0.001, optimism=optimism)
        self.floor = floor
        self.optimism = optimism
        self.cost_power = cost_power

    def start(self, topics: Sequence[Topic], context: int) -> None:
        super().start(topics, context)
        self._members = np.clip([topic.size // context for topic in topics], 1, _MOST_MEMBERS)
        # `zeros` would leave the page faults of a million choices to the first step.
        self._known = {name: np.full(len(topics), 0.0) for name in _COLUMNS}
        """`gap` and `cost` are means over the recent `evidence`. `mean` and `variance` are of all rewards so far, and
        `recent_mean` weighs each draw by about the square of its number."""
        self._clock = 0
        """Draws heard. Evidence is stored times the clock, so that it ages without being touched."""
        self._gaps = np.empty(0)
        self._hearing: Draws | None = None

    def observe_draws(self, draws: Draws) -> None:
        self._hearing = draws
        super().observe_draws(draws)

    def observe(self, topics: np.ndarray, losses: np.ndarray) -> None:
        """Rows that come without their draws are single attempts of equal cost."""
        super().observe(topics, losses)
        draws = self._hearing or Draws(topics, list(np.asarray(losses, np.float64)[:, None]), np.ones(len(topics)))
        self._hearing = None
        heard = [each for each in zip(*draws, strict=True) if len(each[1])]
        if not heard:
            return
        self._clock += len(heard)
        usual = self._usual_reward(losses) if any(len(rewards) == 1 for _, rewards, _ in heard) else 0.0
        gaps = np.array([self._gap(topic, rewards, usual) for topic, rewards, _ in heard])
        self._gaps = np.concatenate([self._gaps, gaps[gaps > 0]])[-_RECENT:]
        if len(self._gaps):
            gaps = np.minimum(gaps, 2 * np.quantile(self._gaps, 0.98, method="lower"))
        for (topic, rewards, cost), gap in zip(heard, gaps, strict=True):
            self._learn(topic, rewards, cost, gap)

    def _usual_reward(self, latest: np.ndarray) -> float:
        tried = np.count_nonzero(self._known["draws"])
        return float((self._known["mean"].sum() + np.sum(latest)) / (tried + len(latest)))

    def _gap(self, topic: int, rewards: np.ndarray, usual: float) -> float:
        """A lone attempt is set against the choice's earlier ones or, the first time, against all choices'."""
        if len(rewards) > 1:
            gap = (rewards.max() - rewards).mean()
        else:
            gap = abs(rewards[0] - (self._known["recent_mean"][topic] if self._known["draws"][topic] else usual))
        return gap if gap > 1e-12 * abs(rewards[0]) else 0.0

    def _learn(self, topic: int, rewards: np.ndarray, cost: float, gap: float) -> None:
        own = {name: column[topic] for name, column in self._known.items()}
        members, reward = self._members[topic], rewards.mean()
        news = len(rewards) * self._clock / np.sqrt(members)  # one member says less of a whole group
        own["evidence"] = own["evidence"] * np.exp(-len(rewards) / (_MEMORY * members)) + news
        share = news / own["evidence"]
        own["gap"] += share * (gap - own["gap"])
        own["cost"] += share * (cost - own["cost"])

        own["draws"] = draws = own["draws"] + 1
        surprise = reward - own["mean"]
        own["mean"] += surprise / draws
        own["recent_mean"] += (reward - own["recent_mean"]) * (3 / (draws + 2))
        own["variance"] += (surprise * (reward - own["mean"]) + rewards.var() - own["variance"]) / draws
        change = abs(own["recent_mean"] - own["mean"]) / np.sqrt(own["variance"]) if own["variance"] > 0 else 0
        own["progress"] = min(1, max(_STALLED, (change + _DOUBT / np.sqrt(draws)) / _PROGRESS))
        for name, column in self._known.items():
            column[topic] = own[name]

    def weights(self) -> np.ndarray:
        gap, evidence, cost = (self._known[name] for name in ("gap", "evidence", "cost"))
        untried, prior = self._known["draws"] == 0, _PRIOR * self._clock
        if not (tried := len(gap) - np.count_nonzero(untried)):
            return np.full(len(gap), 1 / len(gap))
        # In place, since there may be a million. Gaps and costs count in units of their means.
        scores, divisors = gap * evidence, evidence + prior
        scores *= tried / (gap.sum() or 1)
        scores += prior
        scores /= divisors
        scores *= scores
        scores *= self._known["progress"]
        np.multiply(cost, tried / (cost.sum() or 1) / (1 + _OVERHEAD), out=divisors)
        divisors += _OVERHEAD / (1 + _OVERHEAD)
        divisors **= self.cost_power
        scores /= divisors
        scores = np.where(untried, self.optimism, scores)
        scores *= (1 - self.floor) / scores.sum()
        scores += self.floor / len(scores)
        return scores

    def state_dict(self) -> dict[str, Any]:
        tried = np.flatnonzero(self._known["draws"] > 0)
        names = names_of(self)
        own = {name: stored(column[tried]) for name, column in self._known.items()}
        own |= {"names": stored_names([names[place] for place in tried.tolist()]), "gaps": stored(self._gaps)}
        return super().state_dict() | {"clock": self._clock, "tried": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        own, self._clock = state["tried"], state["clock"]
        ordered = Matched(own["names"], names_of(self))
        self._known = {name: ordered(own[name], 0) for name in _COLUMNS}
        self._gaps = own["gaps"].cpu().numpy().copy()
