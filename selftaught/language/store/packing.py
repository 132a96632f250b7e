"""Where the tokens of each topic's training, validation and test text lie. It is cached, so a second start is quick."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from selftaught.language.holdout import Holdout
from selftaught.language.store.entries import mapped, new_entry, summary_of
from selftaught.language.store.ledger import Ledger, SurveyedTopic
from selftaught.language.streams import Stream, Streams
from selftaught.language.survey import SPLITS
from selftaught.language.token_cache import TokenCache

_SPAN = np.dtype(("<i8", 3))


class Packed(NamedTuple):
    streams: list[Streams]
    documents: list[list[int]]
    """For each topic and part. One that is cut counts in each part that has some of it."""
    notes: list[str]


def packed(path: Path, ledger: Ledger, cache: TokenCache) -> Packed | None:
    if (summary := summary_of(path)) is None:
        return None
    counts = np.array(summary["spans"]).T
    spans = np.split(mapped(path, _SPAN, int(counts.sum())), np.cumsum(counts)[:-1])
    streams = [Stream(cache, ledger.shards, each) for each in spans]
    topics = counts.shape[1]
    return Packed([Streams(*streams[each::topics]) for each in range(topics)], summary["documents"], summary["notes"])


def pack(
    path: Path, ledger: Ledger, topics: Sequence[SurveyedTopic], holdout: Holdout, cache: TokenCache, notes: list[str]
) -> None:
    """Write every topic's training spans, then those of validation, then those of test."""
    summary: dict[str, Any] = {"spans": [], "documents": [], "notes": notes}
    with new_entry(path, summary) as file, ExitStack() as stack:
        scratch, *held_out = (stack.enter_context(tempfile.TemporaryFile(dir=path.parent)) for _ in range(3))
        extents = _extents(ledger, cache, scratch)
        for topic in topics:
            spans, documents, lengths = ([0] * len(SPLITS) for _ in range(3))
            for rows, cuts in holdout.cuts(topic):
                shards, owners = ledger.shards_of(rows["number"]), np.cumsum(rows["first"])
                edges = _edges(rows, cuts, extents[rows["number"]], shards, ledger, cache)
                for part, out in enumerate([file, *held_out]):
                    sizes = edges[:, part + 1] - edges[:, part]
                    table = np.column_stack([shards, edges[:, part], lengths[part] + np.cumsum(sizes)])[sizes > 0]
                    out.write(table.astype("<i8").tobytes())
                    spans[part] += len(table)
                    lengths[part] += int(sizes.sum())
                    documents[part] += int(np.count_nonzero(np.diff(owners[sizes > 0], prepend=0)))
            summary["spans"].append(spans)
            summary["documents"].append(documents)
        for out in held_out:
            out.seek(0)
            shutil.copyfileobj(out, file)


def _extents(ledger: Ledger, cache: TokenCache, scratch: IO[bytes]) -> np.ndarray:
    """[pieces, 2]: where each begins and ends among its shard's tokens."""
    for shard in ledger.shards:
        ends = np.cumsum(counts := cache.counts(shard))
        scratch.write(np.column_stack([ends - counts, ends]).tobytes())
    return mapped(scratch, np.dtype((np.int64, 2)), int(ledger.firsts[-1]))


def _edges(
    rows: np.ndarray, cuts: np.ndarray, extents: np.ndarray, shards: np.ndarray, ledger: Ledger, cache: TokenCache
) -> np.ndarray:
    """[pieces, 4]: the tokens at which each begins, is cut for validation and for test, and ends."""
    sizes = rows["bytes"][:, None]
    inner = np.where(cuts == sizes, extents[:, 1:], extents[:, :1])
    for piece, side in np.argwhere((cuts > 0) & (cuts < sizes)):
        shard, cut = ledger.shards[shards[piece]], int(cuts[piece, side])
        if not shard.array:
            ends = np.cumsum(cache.tokenizer.byte_lengths[cache.tokens(shard)[slice(*extents[piece])]])
            # The ratio is 1 unless the tokenizer normalises text.
            cut = int(ends.searchsorted(cut * int(ends[-1:].sum()) // int(sizes[piece, 0]), side="right"))
        inner[piece, side] += cut
    return np.column_stack([extents[:, 0], inner, extents[:, 1]])
