"""A topic's training, validation or test tokens, read as one sequence although they lie in many shards."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from selftaught.language.survey import Shard
from selftaught.language.token_cache import TokenCache


@lru_cache(maxsize=1024)
def _shuffle(windows: int, key: tuple[int, ...]) -> tuple[float, int]:
    """Where a pass begins, as a share of the stream, and a stride that permutes the windows without a table."""
    shift, ratio = np.random.default_rng(key).random(2)
    stride = int(windows * (0.2 + 0.6 * ratio)) + 1
    while math.gcd(stride, windows) != 1:
        stride += 1
    return shift, stride


class Stream:
    """Documents packed end to end. `spans` is [n, 3]: a shard, a first token in it, and an end in the stream."""

    def __init__(self, cache: TokenCache, shards: Sequence[Shard], spans: np.ndarray) -> None:
        self._cache = cache
        self._shards = shards
        self._spans = spans
        self._ends = spans[:, 2]

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def read(self, start: int, length: int) -> np.ndarray:
        """`length` tokens from `start`, going on from the beginning where the stream ends."""
        window = np.empty(length, np.int64)
        filled = 0
        while filled < length:
            position = (start + filled) % len(self)
            span = self._ends.searchsorted(position, side="right")
            shard, first, end = self._spans[span].tolist()
            taken = min(end - position, length - filled)
            first += position - (int(self._ends[span - 1]) if span else 0)
            window[filled : filled + taken] = self._cache.tokens(self._shards[shard])[first : first + taken]
            filled += taken
        return window

    def shuffled_window(self, number: int, context: int, key: Sequence[int]) -> np.ndarray:
        """Window `number` of an endless order that covers the stream once per pass, each pass cut and shuffled anew."""
        windows = max(1, len(self) // context)
        lap, place = divmod(number, windows)
        shift, stride = _shuffle(windows, (*key, lap))
        return self.read(int(shift * len(self)) + place * stride % windows * context, context + 1)

    def window_starts(self, context: int, limit: int | None) -> Sequence[int]:
        """Windows that predict each token once, or evenly spread ones that predict about `limit` tokens."""
        starts = range(0, len(self) - 1, context)
        wanted = len(starts) if limit is None else -(-limit // context)
        return starts if wanted >= len(starts) else [starts[index * len(starts) // wanted] for index in range(wanted)]


class Streams(NamedTuple):
    train: Stream
    validation: Stream
    test: Stream
