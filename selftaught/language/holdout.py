"""Divides a topic into training, validation and test text, independently of tokenizer, seed and file order.

A document goes where the hash of its opening sends it, so copies stay together and a new file moves few others or none.
A topic with too few documents for that gives up the end of its text instead: validation first, then test.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from selftaught.errors import UserError, require_fraction
from selftaught.language.survey import Shard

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

    def cuts(self, shards: Sequence[Shard]) -> Iterator[np.ndarray]:
        """For each shard of a topic, [pieces, 2]: the bytes of each piece at which validation and test text begin."""
        total = sum(shard.bytes for shard in shards)
        enough = min(_ENOUGH_BYTES, total // 10)
        limits = self._limits(shards, enough)
        held = sum(int(pieces["bytes"][_parts(pieces, limits) > 0].sum()) for pieces in _tables(shards))
        if limits[0] <= limits[1] and 2 * held <= total:
            for pieces in _tables(shards):
                yield pieces["bytes"][:, None].astype(np.int64) * (_parts(pieces, limits)[:, None] <= [0, 1])
            return
        starts, total = _distinct_offsets(np.concatenate(list(_tables(shards))))
        enough = min(_ENOUGH_BYTES, total // 10)
        test = (
            min(int(total * (1 - self.test_fraction)), total - enough * (self.test_fraction > 0)) if enough else total
        )
        validation = test - max(int(total * self.validation_fraction), enough * (self.validation_fraction > 0))
        for pieces in _tables(shards):
            own, starts = starts[: len(pieces)], starts[len(pieces) :]
            yield np.clip(np.array([validation, test]) - own[:, None], 0, pieces["bytes"][:, None])

    def _limits(self, shards: Sequence[Shard], enough: int) -> tuple[float, float]:
        """Documents placed below the first limit are test data, and those above the second are validation data."""
        # Only the outermost documents can be needed, so memory does not grow with the topic.
        places, sizes = np.empty(0), np.empty(0, np.int64)
        for pieces in _tables(shards):
            places, sizes = np.append(places, _places(pieces)), np.append(sizes, pieces["bytes"])
            order = np.argsort(places, kind="stable")
            order = np.delete(order, np.s_[_ENOUGH_BYTES : max(_ENOUGH_BYTES, len(order) - _ENOUGH_BYTES)])
            places, sizes = places[order], sizes[order]
        lowest = places[np.searchsorted(np.cumsum(sizes), enough)]
        highest = places[::-1][np.searchsorted(np.cumsum(sizes[::-1]), enough)]
        return (
            max(self.test_fraction, np.nextafter(lowest, 2)) if self.test_fraction else 0.0,
            min(1 - self.validation_fraction, np.nextafter(highest, -1)) if self.validation_fraction else 1.0,
        )


def _tables(shards: Sequence[Shard]) -> Iterator[np.ndarray]:
    return (shard.pieces() for shard in shards)


def _distinct_offsets(pieces: np.ndarray) -> tuple[np.ndarray, int]:
    """Where each piece lies in the topic's text, and that text's size, if copies of a document lie on one another."""
    sizes = pieces["bytes"].astype(np.int64)
    firsts, documents = np.flatnonzero(pieces["first"]), np.cumsum(pieces["first"]) - 1
    lengths, starts = np.add.reduceat(sizes, firsts), np.cumsum(sizes) - sizes
    identities = np.column_stack([pieces["key"][firsts], lengths.astype(np.uint64)])
    _, earliest, kinds = np.unique(identities, axis=0, return_index=True, return_inverse=True)
    originals = earliest[kinds]
    new_text = lengths * (originals == np.arange(len(firsts)))
    shifts = (np.cumsum(new_text) - new_text)[originals] - starts[firsts]
    return starts + shifts[documents], int(new_text.sum())


def _places(pieces: np.ndarray) -> np.ndarray:
    return (pieces["key"] >> np.uint64(11)) / 2**53


def _parts(pieces: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    """0 for training, 1 for validation, 2 for test."""
    places = _places(pieces)
    return np.where(places < limits[0], 2, places > limits[1])
