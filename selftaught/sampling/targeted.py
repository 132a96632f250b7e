"""Trains on what most helps a small sample of the data that the user cares about.

`Curriculum` finds the shares from n-gram counts, in `language/selection.py`. `Mixture` measures gradients, after DGA (Fan
et al., arXiv 2410.02498): a source gains weight while its gradient points the way of the target's. The departures:

- Alignment is a cosine, so neither the loss's scale nor a source with large gradients decides.
- Each source is measured twice. The weights move only as far as the sources differ by more than the two measures do.
- The first measurements come at doubling intervals, since an early step on the right data is worth as much as a late one.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from selftaught.errors import UserError, require_at_least, require_fraction
from selftaught.sampling.base import Sampler, Topic

_FIRST_STEP = 4
_FARTHEST = 6.0  # in logarithms below the first source, so that a dropped one can come back

log = logging.getLogger(__name__)


class Targeted(Sampler):
    """Mixes the data toward the DataModule's `target`, which is never trained on.

    Example::

        Mixture(train, target=sample, sampler=Targeted())

    Args:
        passes: How often `Curriculum` may train on the same text, for each time that the run could read all of it.
        floor: The share of rows that is spread evenly over the topics.
        probe_examples: Examples of each source whose gradient `Mixture` compares with the target's.
        probe_budget: The most that those gradients may cost once the run is under way, as a share of training.
        step_size: How far one comparison moves the logarithms of the weights in `Mixture`.
    """

    hears = "losses"
    _ACCOUNTED = ("_shares", "_logits", "_probed_at")

    def __init__(
        self,
        passes: float = 2.0,
        floor: float = 0.01,
        probe_examples: int = 16,
        probe_budget: float = 0.1,
        step_size: float = 1.0,
    ) -> None:
        require_at_least(1, passes=passes)
        require_at_least(2, probe_examples=probe_examples)
        require_at_least(0.001, probe_budget=probe_budget, step_size=step_size)
        require_fraction(floor=floor)
        self.passes = passes
        self.floor = floor
        self.probe_examples = probe_examples
        self.probe_budget = probe_budget
        self.step_size = step_size

    def start(self, topics: Sequence[Topic], context: int) -> None:
        super().start(topics, context)
        self._logits = np.zeros(len(topics))
        self._probed_at = 0
        self._shares: np.ndarray | None = None
        """Set by a DataModule that works them out by itself."""

    def weights(self) -> np.ndarray:
        shares = np.exp(self._logits) if self._shares is None else self._shares
        return (1 - self.floor) * shares / shares.sum() + self.floor / len(self.topics)

    def _probe_is_due(self, step: int, cost: float) -> bool:
        """`cost` is that of one comparison, in optimiser steps."""
        gap = min(max(_FIRST_STEP, self._probed_at, cost), cost / self.probe_budget)
        return step - self._probed_at >= gap and len(self.topics) > 1

    def _observe_alignment(self, step: int, cosines: np.ndarray) -> None:
        """`cosines` is [sources, 2], for two halves of each source's examples; NaN where a gradient is not finite."""
        self._probed_at = step
        if (known := np.isfinite(cosines).all(1)).sum() < 2:
            return
        means = cosines[known].mean(1)
        noise, spread = np.mean(np.diff(cosines[known]) ** 2) / 4, means.var(ddof=1)
        if spread > noise:
            centred = means - np.average(means, weights=np.exp(self._logits[known]))
            self._logits[known] += self.step_size * (1 - noise / spread) * centred / np.sqrt(spread)
            self._logits = np.maximum(self._logits - self._logits.max(), -_FARTHEST)

    def state_dict(self) -> dict[str, Any]:
        shares = None if self._shares is None else self.by_name(self._shares)
        own = {"logits": self.by_name(self._logits), "probed_at": self._probed_at, "shares": shares}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._logits = self.in_order(state["logits"], float(np.mean(list(state["logits"].values()))))
        self._probed_at = state["probed_at"]
        if state["shares"] and (shares := self.in_order(state["shares"], 0.0)).any():
            self._shares = shares


def require_target(sampler: Sampler, given: bool, setting: str, reports: bool) -> None:
    """Another sampler may be given one, so that a comparison of samplers needs only one list of settings."""
    if isinstance(sampler, Targeted) and not given:
        raise UserError(f"Targeted needs a sample of the data to aim at. Give it with {setting}.")
    if given and reports and not isinstance(sampler, Targeted):
        log.warning("%s does not aim at the target. Choose the sampler Targeted for that.", type(sampler).__name__)
