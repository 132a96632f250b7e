"""Tokenised shards on disk, named by their text and tokenizer, and memory-mapped for reading."""

import resource
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import numpy as np

from selftaught.files.storage import replacing
from selftaught.language.store.entries import mapped
from selftaught.language.survey import Shard
from selftaught.language.tokenizer import Tokenizer
from selftaught.machine import hardware

_COUNT = np.dtype("<u4")
_BATCH_BYTES = 2**18
_QUEUED_SHARDS = 256
OPEN_SHARDS = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**63 // 4, 2**14)
"""Each map holds a file descriptor, so maps take a quarter of those allowed, and of the maps that Linux allows."""


class TokenCache:
    """A shard's file holds each piece's token count, then the tokens. A token array stays where it is."""

    def __init__(self, cache: Path, tokenizer: Tokenizer) -> None:
        self.folder = cache / "tokens" / tokenizer.fingerprint
        self.tokenizer = tokenizer
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")

    def _path(self, shard: Shard) -> Path:
        return self.folder / shard.digest[:2] / shard.digest

    def counts(self, shard: Shard) -> np.ndarray:
        counts = shard.pieces()["bytes"] if shard.array else np.fromfile(self._path(shard), _COUNT, shard.count)
        return counts.astype(np.int64)

    def holds(self, shard: Shard) -> bool:
        if shard.array:
            return True
        try:
            counts, size = self.counts(shard), self._path(shard).stat().st_size
        except FileNotFoundError:
            return False
        return size == shard.count * _COUNT.itemsize + counts.sum() * self.dtype.itemsize

    @lru_cache(OPEN_SHARDS)  # noqa: B019 (the limit is the process's, so all caches share it)
    def tokens(self, shard: Shard) -> np.ndarray:
        if shard.array:
            return shard.array.map()
        return mapped(self._path(shard), self.dtype, -1, shard.count * _COUNT.itemsize)

    def fill(self, shards: Sequence[Shard], advance: Callable[[int], None]) -> None:
        """Tokenise those that are missing, on all cores. `advance` hears of each one's bytes."""
        with ThreadPoolExecutor(hardware.cores()) as pool:
            try:
                for start in range(0, len(shards), _QUEUED_SHARDS):
                    for size in pool.map(self._provide, shards[start : start + _QUEUED_SHARDS]):
                        advance(size)
            finally:
                pool.shutdown(cancel_futures=True)

    def _provide(self, shard: Shard) -> int:
        if not self.holds(shard):
            self._tokenise(shard)
        return shard.bytes

    def _tokenise(self, shard: Shard) -> None:
        pieces, texts, counts = shard.pieces(), shard.texts(), []
        batches = np.flatnonzero(np.diff(np.cumsum(pieces["bytes"]) // _BATCH_BYTES)) + 1
        with replacing(self._path(shard), durable=False) as temporary, temporary.open("wb") as file:
            file.seek(shard.count * _COUNT.itemsize)
            for start, end in zip([0, *batches], [*batches, shard.count], strict=True):
                tokens, sizes = self._framed(*self.tokenizer.encode_flat(texts[start:end]), pieces[start:end])
                file.write(tokens.astype(self.dtype).tobytes())
                counts.append(sizes)
            file.seek(0)
            file.write(np.concatenate(counts).astype(_COUNT).tobytes())

    def _framed(self, tokens: np.ndarray, sizes: np.ndarray, pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With the tokens that begin and end each document."""
        if (end := self.tokenizer.end_id) is not None:
            tokens, sizes = np.insert(tokens, np.cumsum(sizes)[pieces["last"]], end), sizes + pieces["last"]
        for start in reversed(self.tokenizer.start_ids):
            places = (np.cumsum(sizes) - sizes)[pieces["first"]]
            tokens, sizes = np.insert(tokens, places, start), sizes + pieces["first"]
        return tokens, sizes
