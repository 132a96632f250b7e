"""Tokenised shards on disk, named by their text and tokenizer, and memory-mapped for reading."""

import itertools
import mmap
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import numpy as np

from selftaught.errors import UserError
from selftaught.files.storage import replacing
from selftaught.language.documents import Piece, read_pieces
from selftaught.language.survey import Shard, Survey, group_shards, shard_digest
from selftaught.language.tokenizer import Tokenizer
from selftaught.machine import hardware

_COUNT = np.dtype("<u4")
_BATCH_CHARACTERS = 2**18
_OPEN_SHARDS = 128  # each map holds a file descriptor, and macOS allows 256 by default


class TokenCache:
    """A shard's file holds each piece's token count, then the tokens."""

    def __init__(self, cache: Path, tokenizer: Tokenizer) -> None:
        self.folder = cache / "tokens" / tokenizer.fingerprint
        self.tokenizer = tokenizer
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")
        self.tokens = lru_cache(_OPEN_SHARDS)(self._map)

    def _path(self, shard: Shard) -> Path:
        return self.folder / shard.digest[:2] / shard.digest

    def counts(self, shard: Shard) -> np.ndarray:
        return np.fromfile(self._path(shard), _COUNT, shard.count).astype(np.int64)

    def holds(self, shard: Shard) -> bool:
        try:
            counts, size = self.counts(shard), self._path(shard).stat().st_size
        except FileNotFoundError:
            return False
        return size == shard.count * _COUNT.itemsize + counts.sum() * self.dtype.itemsize

    def _map(self, shard: Shard) -> np.ndarray:
        with self._path(shard).open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, self.dtype, offset=shard.count * _COUNT.itemsize)

    def fill(self, surveys: Sequence[Survey], advance: Callable[[int], None]) -> None:
        """Tokenise the shards that are missing, on all cores. `advance` hears of each one's bytes."""
        cores = hardware.cores()
        running: deque[Future[int]] = deque()
        with ThreadPoolExecutor(cores) as pool:
            for shard, pieces in self._missing(surveys):
                running.append(pool.submit(self._tokenise, shard, pieces))
                if len(running) > cores:
                    advance(running.popleft().result())
            for future in running:
                advance(future.result())

    def _missing(self, surveys: Sequence[Survey]) -> Iterator[tuple[Shard, list[Piece]]]:
        for survey in surveys:
            if all(self.holds(shard) for shard in survey.shards):
                continue
            for shard, pieces in itertools.zip_longest(survey.shards, group_shards(read_pieces(survey.path))):
                if shard is None or pieces is None or shard_digest(pieces) != shard.digest:
                    raise UserError(f"{survey.path} changed while it was being read. Start again once it is whole.")
                if not self.holds(shard):
                    yield shard, pieces

    def _tokenise(self, shard: Shard, pieces: list[Piece]) -> int:
        start = self.tokenizer.start_ids
        end = [] if self.tokenizer.end_id is None else [self.tokenizer.end_id]
        counts = []
        with replacing(self._path(shard), durable=False) as temporary, temporary.open("wb") as file:
            file.seek(shard.count * _COUNT.itemsize)
            for batch in group_shards(pieces, _BATCH_CHARACTERS):
                flat, sizes = self.tokenizer.encode_flat([each.text for each in batch])
                for piece, ids in zip(batch, np.split(flat, sizes.cumsum()[:-1]), strict=True):
                    tokens = np.concatenate([start * piece.first, ids, end * piece.last]).astype(self.dtype)
                    counts.append(len(tokens))
                    file.write(tokens.tobytes())
            file.seek(0)
            file.write(np.array(counts, _COUNT).tobytes())
        return shard.bytes
