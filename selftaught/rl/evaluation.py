"""Playing whole episodes on fixed seeds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from selftaught.rl.environments import Environments, View
from selftaught.rl.spaces import each

Player = Callable[[View], np.ndarray]
VALIDATION_SEED, TEST_SEED, TRAINING_SEED = 10_000, 1_000_000, 2**31
"""Where each range of seeds begins."""


class Episodes(NamedTuple):
    """One entry for each episode."""

    capped: np.ndarray
    results: dict[str, np.ndarray]
    """`return`, `length`, and each number that only an episode's last step has in its info."""

    @classmethod
    def joined(cls, parts: Sequence["Episodes"]) -> "Episodes":
        keys = dict.fromkeys(key for part in parts for key in part.results)
        columns = {key: [part.results.get(key, np.full(len(part.capped), np.nan)) for part in parts] for key in keys}
        return cls(np.concatenate([part.capped for part in parts]), {k: np.concatenate(v) for k, v in columns.items()})

    def summary(self) -> dict[str, float]:
        """`game/stages` gives `stages_mean`, `stages_median`, `stages_p90`, `stages_max` and `stages_std`."""
        summary = {"episodes": float(len(self.capped)), "capped": float(self.capped.sum())}
        for key, values in self.results.items():
            name, values = key.rpartition("/")[2], values[~np.isnan(values)]
            if len(values) and f"{name}_mean" not in summary:
                figures = (values.mean(), np.median(values), np.percentile(values, 90), values.max(), values.std())
                kinds = ("mean", "median", "p90", "max", "std")
                summary |= {f"{name}_{kind}": float(figure) for kind, figure in zip(kinds, figures, strict=True)}
        return summary


def play_episodes(envs: Environments, player: Player, seeds: Sequence[int], max_steps: int) -> Episodes:
    """One episode in each environment, all at once. Later episodes are ignored, since they would favour short ones."""
    view, playing = envs.reset(seeds), np.ones(envs.count, bool)
    returns, lengths, capped = np.zeros(envs.count), np.zeros(envs.count), np.zeros(envs.count, bool)
    last: dict[str, np.ndarray] = {}
    running_keys: set[str] = set()
    actions = player(view)
    for now in range(1, max_steps + 1):
        step = envs.step(actions)
        returns[playing] += step.rewards[playing]
        lengths += playing
        ended = playing & (step.terminated | step.truncated)
        capped |= ended & ~step.terminated
        playing &= ~ended
        for key, numbers in step.infos.items():
            if key not in running_keys and not np.isnan(numbers[playing]).all():
                running_keys.add(key)
            if ended.any():
                last.setdefault(key, np.full(envs.count, np.nan))[ended] = numbers[ended]
        if now == max_steps or not playing.any():
            break
        # The others need only a legal action, and a search for one would be wasted.
        observations, masks = step.view
        if masks is not None and actions.ndim == 1:
            actions = masks.argmax(axis=1)
        asked = playing if masks is None or actions.ndim == 1 else np.ones_like(playing)
        actions[asked] = player(
            View(each(lambda x, rows=asked: x[rows], observations), masks if masks is None else masks[asked])
        )
    for key, numbers in envs.episode_info().items():
        last.setdefault(key, np.full(envs.count, np.nan))[playing] = numbers[playing]
    terminal = {key: values for key, values in last.items() if key not in running_keys}
    return Episodes(capped | playing, {"return": returns, "length": lengths, **terminal})
