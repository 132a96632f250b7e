"""Divides a topic into training, validation and test text, independently of tokenizer, seed and file order.

A document goes where the hash of its opening sends it, so copies stay together and a new file moves few others or none.
A topic with too few documents for that gives up the end of its text instead: validation first, then test. So does one
with token arrays, which have no documents. A part that the corpus itself gives the topic is taken as it is.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from selftaught.errors import UserError, require_fraction
from selftaught.language.store.ledger import Documents, SurveyedTopic

_ENOUGH_BYTES = 4096
"""A held-out part is grown towards this size, where a tenth of the topic allows."""


@dataclass(frozen=True)
class Holdout:
    validation_fraction: float
    test_fraction: float

    def __post_init__(self) -> None:
        require_fraction(validation_fraction=self.validation_fraction, test_fraction=self.test_fraction)
        if self.validation_fraction + self.test_fraction > 0.5:
            raise UserError("validation_fraction and test_fraction add up to more than 0.5; lower them.")

    def cuts(self, topic: SurveyedTopic) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A topic's pieces in chunks, each with [pieces, 2]: the bytes at which validation and test text begin."""
        train, validation, test = topic.splits
        lacking = Holdout(self.validation_fraction * (not validation.bytes), self.test_fraction * (not test.bytes))
        if train.bytes:
            yield from lacking._divided(train, topic.tokenised)
        for part, documents in enumerate([validation, test], start=1):
            yield from ((rows, _sent_to(rows, np.full(len(rows), part))) for rows in documents.chunks())

    def _divided(self, documents: Documents, by_position: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if not by_position and (limits := self.limits(documents)):
            yield from ((rows, _sent_to(rows, _parts(rows, limits))) for rows in documents.chunks())
            return
        total = documents.distinct_bytes
        enough = min(_ENOUGH_BYTES, total // 10)
        test = (
            min(int(total * (1 - self.test_fraction)), total - enough * (self.test_fraction > 0)) if enough else total
        )
        validation = test - max(int(total * self.validation_fraction), enough * (self.validation_fraction > 0))
        for rows in documents.chunks():
            yield rows, np.clip(np.array([validation, test]) - rows["offset"][:, None], 0, rows["bytes"][:, None])

    def limits(self, documents: Documents) -> tuple[float, float] | None:
        """Documents placed below the first are test data, and those above the second are validation data.

        None if that would leave less than half of the text to train on.
        """
        enough = min(_ENOUGH_BYTES, documents.bytes // 10)
        # Only the outermost documents can be needed, so memory does not grow with the topic.
        places, sizes = np.empty(0), np.empty(0, np.int64)
        for rows in documents.chunks():
            places, sizes = np.append(places, _places(rows)), np.append(sizes, rows["bytes"])
            order = np.argsort(places, kind="stable")
            order = np.delete(order, np.s_[_ENOUGH_BYTES : max(_ENOUGH_BYTES, len(order) - _ENOUGH_BYTES)])
            places, sizes = places[order], sizes[order]
        lowest = places[np.searchsorted(np.cumsum(sizes), enough)]
        highest = places[::-1][np.searchsorted(np.cumsum(sizes[::-1]), enough)]
        limits = (
            max(self.test_fraction, np.nextafter(lowest, 2)) if self.test_fraction else 0.0,
            min(1 - self.validation_fraction, np.nextafter(highest, -1)) if self.validation_fraction else 1.0,
        )
        held = sum(int(rows["bytes"][_parts(rows, limits) > 0].sum()) for rows in documents.chunks())
        return limits if limits[0] <= limits[1] and 2 * held <= documents.bytes else None


def _places(rows: np.ndarray) -> np.ndarray:
    return (rows["key"] >> np.uint64(11)) / 2**53


def _parts(rows: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    """0 for training, 1 for validation, 2 for test."""
    places = _places(rows)
    return np.where(places < limits[0], 2, places > limits[1])


def _sent_to(rows: np.ndarray, parts: np.ndarray) -> np.ndarray:
    return rows["bytes"][:, None].astype(np.int64) * (parts[:, None] <= [0, 1])
