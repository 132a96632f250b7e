"""A sampler as a DataModule holds it: paired with the right feedback, checked at each draw, and saved whole."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from selftaught.errors import UserError
from selftaught.sampling.base import Sampler, Signal, Topic, checked_weights, overrides, shares
from selftaught.sampling.keeping import Keeper

log = logging.getLogger(__name__)


class Steering:
    """Refuses a sampler that cannot use `signal`, which is what the DataModule named `owner` feeds back."""

    def __init__(self, sampler: Sampler, owner: str, signal: Signal) -> None:
        if not isinstance(sampler, Sampler):
            raise UserError(f"sampler is {sampler!r}; give an instance of a Sampler, such as LearningProgress().")
        self.sampler, self.name, self._signal = sampler, type(sampler).__name__, signal
        if sampler.hears not in (None, signal):
            raise UserError(
                f"{self.name} hears {sampler.hears}, but {owner} feeds back {signal}. "
                f"Choose a sampler that hears {signal}, or Uniform, Proportional or Fixed."
            )

    def start(self, topics: Sequence[Topic], context: int, new_run: bool, reports: bool) -> None:
        """`reports` says whether this is the rank that prints warnings."""
        self.sampler.start(topics, context)
        self._keeper, self._reports = Keeper(self.sampler, reports), reports
        self._heard = False
        if new_run:
            self.sampler.begin_run()

    @property
    def probes(self) -> bool:
        return overrides(self.sampler, "probe_rows_wanted") or overrides(self.sampler, "probe_tokens_wanted")

    def probe_rows_wanted(self) -> int:
        if overrides(self.sampler, "probe_rows_wanted"):
            return self.sampler.probe_rows_wanted()
        return -(-self.sampler.probe_tokens_wanted() // self.sampler.context)

    def draw(self, rows: int, rng: np.random.Generator, step: int) -> np.ndarray:
        sampler = self.sampler
        sampler.upcoming_step = step
        if not overrides(sampler, "draw"):
            return sampler.draw(rows, rng)
        checked_weights(sampler)
        topics, count = np.asarray(sampler.draw(rows, rng)), len(sampler.topics)
        if topics.shape != (rows,) or topics.dtype.kind not in "iu" or topics.min() < 0 or topics.max() >= count:
            raise UserError(
                f"{self.name}.draw() gave {np.array2string(topics, threshold=8)} at step {step}. "
                f"It must give {rows} whole numbers from 0 to {count - 1}."
            )
        return topics.astype(np.int64, copy=False)

    def observe(self, topics: np.ndarray, results: np.ndarray) -> None:
        """One step's rows. A negative topic, or a result that is not finite, is left out."""
        self._heard = True
        usable = (topics >= 0) & np.isfinite(results)
        self.sampler.observe(topics[usable], results[usable])

    def require_heard(self, remedy: str) -> None:
        """Call it once a step has been trained on."""
        sampler = self.sampler
        if self._heard or sampler.hears is None or sampler.steps:
            return
        message = f"{self.name} has heard no {self._signal}, so it cannot adapt. {remedy}"
        declared = any("hears" in vars(kind) for kind in type(sampler).__mro__ if kind is not Sampler)
        if declared or self.probes or overrides(sampler, "observe"):
            raise UserError(f"{message} Or choose a sampler that needs none: Uniform, Proportional or Fixed.")
        self._heard = True  # it may not read what it hears, so the run goes on
        if self._reports:
            log.warning("%s If it needs none, set `hears = None` in its class.", message)

    def shares(self) -> np.ndarray:
        return shares(self.sampler)

    def metrics(self, weights: np.ndarray) -> dict[str, float]:
        losses = self.sampler.by_name(self.sampler.losses)
        kind = "loss" if self._signal == "losses" else "reward"
        return {
            **{f"topic_weight/{name}": weight for name, weight in self.sampler.by_name(weights).items()},
            **{f"topic_{kind}/{name}": loss for name, loss in losses.items() if np.isfinite(loss)},
        }

    def table(self) -> list[list[Any]]:
        """Each topic's name, share and running result."""
        rows = zip(self.sampler.topics, self.shares().tolist(), self.sampler.losses.tolist(), strict=True)
        return [[topic.name, share, loss if np.isfinite(loss) else None] for topic, share, loss in rows]

    def state(self) -> dict[str, Any]:
        """Entries for the DataModule's shared state, which `load` is later given whole."""
        return self._keeper.state()

    def load(self, shared: dict[str, Any]) -> None:
        self._keeper.load(shared)
