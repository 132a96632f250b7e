"""A topic's training, validation or test tokens, read as one sequence although they lie in many shards."""

import math
from collections.abc import Iterable, Sequence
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
    """Documents packed end to end. `spans` is [n, 3]: a shard's number, a first token and a length."""

    def __init__(self, cache: TokenCache, shards: Sequence[Shard], spans: np.ndarray) -> None:
        self._cache = cache
        self._shards = shards
        self._spans = spans
        self._ends = np.cumsum(spans[:, 2], dtype=np.int64)

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def read(self, start: int, length: int) -> np.ndarray:
        """`length` tokens from `start`, going on from the beginning where the stream ends."""
        window = np.empty(length, np.int64)
        filled = 0
        while filled < length:
            position = (start + filled) % len(self)
            span = self._ends.searchsorted(position, side="right")
            shard, first, size = self._spans[span].tolist()
            left = int(self._ends[span]) - position
            taken = min(left, length - filled)
            first += size - left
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


def split_streams(cache: TokenCache, shards: Sequence[Shard], cuts: Iterable[np.ndarray]) -> Streams:
    """Turn `Holdout.cuts`, which are in bytes, into runs of tokens."""
    parts: list[list[np.ndarray]] = [[], [], []]
    for number, (shard, byte_cuts) in enumerate(zip(shards, cuts, strict=True)):
        counts, sizes = cache.counts(shard), shard.pieces()["bytes"][:, None]
        starts = np.cumsum(counts) - counts
        token_cuts = np.where(byte_cuts == sizes, counts[:, None], 0)
        for piece, side in np.argwhere((byte_cuts > 0) & (byte_cuts < sizes)):
            tokens = cache.tokens(shard)[starts[piece] : starts[piece] + counts[piece]]
            ends = np.cumsum(cache.tokenizer.byte_lengths[tokens])
            # The ratio is 1 unless the tokenizer normalises text.
            cut = int(byte_cuts[piece, side]) * int(ends[-1:].sum()) // int(sizes[piece, 0])
            token_cuts[piece, side] = ends.searchsorted(cut, side="right")
        edges = starts[:, None] + np.column_stack([np.zeros_like(counts), token_cuts, counts])
        for part, spans in enumerate(parts):
            spans.append(_merged(number, edges[:, part], edges[:, part + 1]))
    return Streams(*(Stream(cache, shards, np.concatenate(spans)) for spans in parts))


def _merged(shard: int, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    starts, ends = starts[ends > starts], ends[ends > starts]
    gaps = starts[1:] != ends[:-1]
    starts, ends = np.append(starts[:1], starts[1:][gaps]), np.append(ends[:-1][gaps], ends[-1:])
    return np.column_stack([np.full_like(starts, shard), starts, ends - starts]).astype(np.uint32)
