"""A corpus as runs under the legacy rules see it: in the order of its files, with fingerprints that depend on it."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from selftaught.language.documents import Piece
from selftaught.language.holdout import Holdout
from selftaught.language.store.entries import digest, new_entry, summary_of
from selftaught.language.store.ledger import Arrangement, Documents, Ledger, SurveyedTopic, places_in_documents
from selftaught.language.survey import Survey, group_shards

FILE_ORDER = Arrangement(splits=False, by_hash=False)
_DIGESTED_CHARACTERS = 2**21


def as_filed(ledger: Ledger, topics: Sequence[SurveyedTopic], holdout: Holdout) -> list[SurveyedTopic]:
    """The topics with the fingerprints and the offsets that such runs know."""
    path = ledger.path.with_suffix(".digests")
    if (digests := summary_of(path)) is None:
        with new_entry(path, digests := {topic.name: [] for topic in topics}):
            for source in (each for each in ledger.sources if each.survey.shards):
                digests[source.topic] += _digests(source.survey)
    return [
        replace(
            topic,
            splits=[_with_offsets(topic.splits[0], holdout), *topic.splits[1:]],
            fingerprint=digest(topic.level, digests[topic.name]),
        )
        for topic in topics
    ]


def _digests(survey: Survey) -> Iterator[str]:
    pieces = (
        Piece(text, first, last)
        for shard in survey.shards
        for text, (first, last) in zip(shard.texts(), shard.pieces()[["first", "last"]].tolist(), strict=True)
    )
    for group in group_shards(pieces, _DIGESTED_CHARACTERS, math.inf):
        text = "".join(f"{len(piece.text)}:{piece.first:d}{piece.last:d}{piece.text}" for piece in group)
        yield hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _with_offsets(documents: Documents, holdout: Holdout) -> Documents:
    """Here the copies of a document lie anywhere, and finding them takes memory, so it is done only where needed."""
    if holdout.limits(documents):
        return documents
    rows = documents.rows.copy()
    firsts, owners = np.flatnonzero(rows["first"]), np.cumsum(rows["first"]) - 1
    lengths = np.add.reduceat(rows["bytes"].astype(np.int64), firsts)
    identities = np.column_stack([rows["key"][firsts], lengths.astype(np.uint64)])
    _, earliest, kinds = np.unique(identities, axis=0, return_index=True, return_inverse=True)
    originals = earliest[kinds]
    new_text = lengths * (originals == np.arange(len(firsts)))
    rows["offset"] = (np.cumsum(new_text) - new_text)[originals][owners] + places_in_documents(rows)
    return replace(documents, rows=rows, distinct_bytes=int(new_text.sum()))
