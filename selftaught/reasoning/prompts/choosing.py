"""Turns a sampler's weights, over groups or single prompts, into each step's prompts."""

import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from selftaught.errors import UserError
from selftaught.sampling.base import Draws, Sampler, Topic, overrides
from selftaught.sampling.columns import FEW, Matched, stored, stored_names
from selftaught.sampling.steering import Steering

_MOST_COLUMNS = 100
_MOST_ROWS = 200
_MOST_SKIPPED = 32  # for each prompt that is chosen


class Chooser:
    """Every rank runs the same one on the same results. It refuses a sampler that hears losses."""

    def __init__(self, sampler: Sampler) -> None:
        self._steering = Steering(sampler, "Prompts", "rewards")
        self.sampler = sampler
        if self._steering.probes:
            raise UserError(
                f"{self._steering.name} asks for probes, which Prompts does not score. "
                "Choose Learnability, Uniform, Proportional or Fixed."
            )

    def start(self, ids: Sequence[str], groups: Sequence[str] | None, seed: int, new_run: bool, reports: bool) -> None:
        """`groups` names each prompt's group. Without them, the sampler chooses among the prompts themselves."""
        self._ids, self._grouped = ids, groups is not None
        if groups is None:
            topics = [Topic(name, 1, 1) for name in ids]
            self._topic_of = np.arange(len(ids))
            self._epochs = _Epochs([""], np.zeros(len(ids), np.int64), seed)
        else:
            topics = [Topic(name, 1, size) for name, size in sorted(Counter(groups).items())]
            places = {topic.name: place for place, topic in enumerate(topics)}
            self._topic_of = np.array([places[name] for name in groups])
            self._epochs = _Epochs(list(places), self._topic_of, seed)
        self._steering.start(topics, 1, new_run, reports)

    def choose(self, count: int, rng: np.random.Generator, step: int) -> np.ndarray:
        """Indices of prompts. One comes twice only if too few have any weight, or a sampler's own `draw` says so."""
        draws_itself = overrides(self.sampler, "draw")
        if self._grouped:
            groups, weights = self._steering.draw(count, rng, step)
            return self._epochs.take(groups if draws_itself else _fitted(groups, weights, self._epochs.sizes, rng))
        if draws_itself:
            return self._steering.draw(count, rng, step)[0]
        weights = self._steering.weights(step)
        most = weights.max()
        if weights.min() == most:
            return self._epochs.take_from(0, count)
        if weights.sum() / most < max(2 * count, len(weights) / _MOST_SKIPPED):
            return _distinct(weights, count, rng)
        # Prompts come up as in a shuffled epoch, and the lighter ones are skipped more often. Independent draws would
        # repeat some before others have come at all, which costs held-out accuracy.
        chosen: dict[int, None] = {}
        while lacking := count - len(chosen):
            offered = self._epochs.take_from(0, lacking)
            chosen |= dict.fromkeys(offered[rng.random(lacking) * most < weights[offered]].tolist())
        return np.array(list(chosen), np.int64)

    def observe(self, chosen: np.ndarray, rewards: Sequence[Sequence[float]], tokens: Sequence[int]) -> None:
        """Hear the rewards of each chosen prompt's answers, and the tokens that were sampled for it."""
        answers = [np.asarray(each, np.float64) for each in rewards]
        self._steering.observe_draws(Draws(self._topic_of[chosen], answers, np.asarray(tokens, np.float64)))

    def metrics(self) -> dict[str, float]:
        """Each group's share and running reward, unless there are too many for a column each."""
        return self._steering.metrics() if self._grouped and len(self.sampler.topics) <= _MOST_COLUMNS else {}

    def table(self) -> list[list[Any]]:
        """Name, share and running reward. Of very many choices, those with the largest shares."""
        return self._steering.table(_MOST_ROWS)

    def state(self) -> dict[str, Any]:
        """Entries for the DataModule's shared state, which `load` is later given whole."""
        own = {"ids": stored_names(self._ids), "grouped": self._grouped, **self._epochs.state()}
        return {**self._steering.state(), "chooser": own}

    def load(self, shared: dict[str, Any], changed: Sequence[str] = ()) -> None:
        """`changed` names the sampler's settings in which a branch differs. Prompts and groups are matched by name."""
        own = shared["chooser"]
        self._epochs.load(own, Matched(own["ids"], self._ids))
        if own["grouped"] == self._grouped:
            self._steering.load(shared, changed)
        else:  # a group may have a prompt's name
            self.sampler.begin_run()


class _Epochs:
    """Hands out each group's prompts in a shuffled order, all of them once before any comes again."""

    def __init__(self, names: list[str], group_of: np.ndarray, seed: int) -> None:
        self._names, self._seed = names, seed
        self.sizes = np.bincount(group_of)
        self._members, self._ends = np.argsort(group_of, kind="stable"), self.sizes.cumsum()
        self._seen = np.zeros(len(group_of), bool)
        """Whether each prompt has come in its group's present epoch."""
        self._finished = np.zeros(len(names), np.int64)
        self._shuffle_large_groups()

    def _shuffle_large_groups(self) -> None:
        self._waiting = {group: self._unseen(group) for group in np.flatnonzero(self.sizes > FEW).tolist()}

    def _of(self, group: int) -> np.ndarray:
        return self._members[self._ends[group] - self.sizes[group] : self._ends[group]]

    def _unseen(self, group: int) -> np.ndarray:
        key = [self._seed, zlib.crc32(ascii(self._names[group]).encode()), self._finished[group]]
        order = np.random.default_rng(key).permutation(self._of(group))
        return order[~self._seen[order]]

    def take(self, groups: np.ndarray) -> np.ndarray:
        """A prompt for each entry of `groups`."""
        chosen = np.empty(len(groups), np.int64)
        for group, count in Counter(groups.tolist()).items():
            chosen[groups == group] = self.take_from(group, count)
        return chosen

    def take_from(self, group: int, count: int) -> np.ndarray:
        waiting = self._waiting[group] if group in self._waiting else self._unseen(group)
        taken, waiting = waiting[:count], waiting[count:]
        self._seen[taken] = True
        while wanted := count - len(taken):
            self._finished[group] += 1
            self._seen[self._of(group)] = False
            waiting = self._unseen(group)
            # What ended the last epoch in this same call waits for the next call.
            places = np.argsort(np.isin(waiting[:count], taken), kind="stable")[:wanted]
            self._seen[waiting[places]] = True
            taken, waiting = np.concatenate([taken, waiting[places]]), np.delete(waiting, places)
        self._waiting[group] = waiting
        return taken

    def state(self) -> dict[str, Any]:
        return {"groups": stored_names(self._names), "finished": stored(self._finished), "seen": stored(self._seen)}

    def load(self, state: dict[str, Any], prompts: Matched) -> None:
        self._finished = Matched(state["groups"], self._names)(state["finished"], 0)
        self._seen = prompts(state["seen"], False)
        self._shuffle_large_groups()


def _fitted(groups: np.ndarray, weights: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`groups`, where the draws for which a group has too few prompts go to the others, while any has room."""
    counts = np.bincount(groups, minlength=len(sizes))
    for place, group in enumerate(groups.tolist()):
        if counts[group] > sizes[group]:
            if not (roomy := weights * (counts < sizes)).any():
                break
            groups[place] = _distinct(roomy, 1, rng)[0]
            counts[group] -= 1
            counts[groups[place]] += 1
    return groups


def _distinct(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draws without replacement. Systematic ones would fall into step with a file whose tasks take turns."""
    edges = weights.cumsum(dtype=np.float64)
    drawn = edges.searchsorted((1 - rng.random(4 * count)) * edges[-1])
    if len(chosen := list(dict.fromkeys(drawn.tolist()))) >= count:
        return np.array(chosen[:count], np.int64)
    left = weights > 0
    left[chosen] = False
    (others,) = left.nonzero()
    with np.errstate(over="ignore"):
        arrivals = rng.exponential(size=len(others)) / weights[others]
    wanted = count - len(chosen)
    first = np.argpartition(arrivals, wanted)[:wanted] if wanted < len(others) else np.argsort(arrivals)
    return np.resize(np.concatenate([chosen, others[first]]), count)
