"""Tells a language run that its held-out text was trained on by a run that it comes from."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from selftaught.errors import listed
from selftaught.language import lineage
from selftaught.language.holdout import Holdout
from selftaught.language.store.ledger import SurveyedTopic

log = logging.getLogger(__name__)


class Ancestry:
    def __init__(self, topics: Sequence[SurveyedTopic], holdout: Holdout) -> None:
        self._topics, self._holdout = topics, holdout
        self._own: np.ndarray | None = None
        self._earlier = lineage.EMPTY
        self._untraced: list[str] = []

    def state(self) -> dict[str, Any]:
        if self._own is None:
            self._own = lineage.sketch_of(self._topics, self._holdout)
        return {"trained_text": torch.from_numpy(self._own), "earlier_text": torch.from_numpy(self._earlier)}

    def load(self, state: dict[str, Any], as_seen: Callable[[Holdout], Sequence[SurveyedTopic]]) -> None:
        """From a `Curriculum`'s shared state: this run's own, or its parent's.

        `as_seen` gives today's topics in the order of that run's.
        """
        self._earlier = state["earlier_text"].cpu().numpy().copy() if "earlier_text" in state else lineage.EMPTY
        holdout, fingerprints = Holdout(*state["holdout"]), set(state["library"].values())
        if holdout == self._holdout and fingerprints == {topic.fingerprint for topic in self._topics}:
            return
        if "trained_text" in state:
            trained = state["trained_text"].cpu().numpy()
        else:  # only the topics that are still here can say what it trained on
            kept = [topic for topic in as_seen(holdout) if topic.fingerprint in fingerprints]
            known = {topic.fingerprint for topic in kept}
            self._untraced = [name for name, each in state["library"].items() if each not in known]
            trained = lineage.sketch_of(kept, holdout)
        self._earlier = lineage.joined(self._earlier, trained)

    def report(self) -> None:
        shares = lineage.shares_seen(self._earlier, self._topics, self._holdout)
        if shares:
            log.warning(
                "Some held-out text was training text for these weights or their parent, so scores are too good: %s.",
                listed(f"{100 * share:.3g}% of {name}'s" for name, share in shares.items()),
            )
        if self._untraced:
            log.warning(
                "The checkpoint does not record which text of %s it trained on, so some may be held out here.",
                listed(self._untraced),
            )
