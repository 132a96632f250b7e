"""From a library's files to streams of tokens: survey, hold out, train a tokenizer, tokenise. Each stage is cached."""

import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from selftaught.errors import UserError, explained
from selftaught.files.locks import Lock
from selftaught.files.storage import cache_root, write_atomically
from selftaught.language.documents import USUAL_FIELDS, Fields, read_pieces
from selftaught.language.holdout import Holdout
from selftaught.language.library import Topic, find_library
from selftaught.language.streams import Stream, Streams, split_streams
from selftaught.language.survey import Shard, Survey, cached_survey, digest, survey
from selftaught.language.token_cache import TokenCache
from selftaught.language.tokenizer import Tokenizer, saved_tokenizer
from selftaught.language.tokenizer_training import TRAINERS
from selftaught.machine.console import Meter, printable

TOKENIZER_SAMPLE_BYTES = 2**24
_CACHE_FOLDER = "text-2"  # a change to what is read from a file, or to an entry's layout, needs a new number

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SurveyedTopic:
    name: str
    level: int
    surveys: list[Survey]

    @property
    def shards(self) -> list[Shard]:
        return [shard for file in self.surveys for shard in file.shards]

    @property
    def fingerprint(self) -> str:
        return digest(self.level, [shard.digest for shard in self.shards])


class Labeller(Protocol):
    """Gives documents their topics, in place of any that the corpus has."""

    identity: str
    """Names what it does, for the cache."""

    def __call__(self, texts: Sequence[str]) -> list[str]:
        """The topic of each document, from its first piece."""


class Corpus:
    """A library's usable topics. `notes` name each guessed encoding, and every line, file and topic passed over."""

    def __init__(
        self,
        path: str | Path,
        holdout: Holdout,
        cache: Path | None = None,
        fields: Fields = USUAL_FIELDS,
        labeller: Labeller | None = None,
    ) -> None:
        library = find_library(path, fields)
        self.root = library.root
        self.holdout = holdout
        self.cache = (cache or cache_root()) / _CACHE_FOLDER
        surveys = self._survey(library.topics)
        self.notes = library.notes + [note for file in surveys.values() for note in file.notes]
        topics = [SurveyedTopic(each.name, each.level, [surveys[p] for p in each.files]) for each in library.topics]
        self.notes += [f"topic {topic.name!r}: skipped, it holds no text" for topic in topics if not topic.shards]
        self.topics = [topic for topic in topics if topic.shards]
        if not self.topics:
            reasons = "".join(f"\n  {note}" for note in self.notes[:10])
            raise UserError(f"{self.root} holds no usable text. It needs text, JSONL or parquet files.{reasons}")

    @contextmanager
    def _working(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        """Do one process's work on this library at a time. The others wait, for as long as it takes."""
        lock = Lock(self.cache / "locks" / digest(str(self.root)))
        done = 0

        def advance(size: int) -> None:
            nonlocal done
            done += size
            meter.update(min(1.0, done / max(total, 1)), f"{done / 1e6:,.0f} MB")

        remedy = "Set SELFTAUGHT_CACHE to another folder."
        with explained(f"Cannot write the cache in {self.cache}", remedy=remedy), ExitStack() as stack:
            stack.callback(lock.release)
            if not lock.acquire():
                log.info("Waiting for another process that is preparing %s.", printable(str(self.root)))
                lock.acquire(math.inf)
            meter = stack.enter_context(Meter(title))
            yield advance

    def _survey(self, topics: list[Topic]) -> dict[Path, Survey]:
        known = {path: cached_survey(path, self.cache) for topic in topics for path in topic.files}
        if new := [path for path, found in known.items() if found is None]:
            with self._working("Reading", sum(path.stat().st_size for path in new)) as advance:
                for path in new:
                    known[path] = cached_survey(path, self.cache) or survey(path, self.cache, advance)
        return {path: found for path, found in known.items() if found}

    def trained_tokenizer(self, kind: str, vocab_size: int, retrain: bool = False) -> Tokenizer:
        """A tokenizer trained on the training text.

        A new one would make every cached token useless. So unless `retrain` is set, the one last trained on this
        library serves for as long as half of the text is unchanged.
        """
        settings = (kind, vocab_size, self.holdout)
        folder = self.cache / "tokenizers" / digest(settings, [topic.fingerprint for topic in self.topics])
        if tokenizer := saved_tokenizer(folder):
            return tokenizer
        record = self.cache / "tokenizers" / f"{digest(settings, str(self.root))}.json"
        sizes = {shard.digest: shard.bytes for topic in self.topics for shard in topic.shards}
        if record.is_file() and not retrain:
            earlier = json.loads(record.read_text())
            unchanged = sum(sizes.get(name, 0) for name in earlier["shards"])
            tokenizer = saved_tokenizer(folder.with_name(earlier["folder"]))
            if tokenizer and 2 * unchanged >= sum(sizes.values()):
                log.info("Keeping the tokenizer trained before the library changed; retrain_tokenizer makes a new one.")
                return tokenizer
        with self._working("Training a tokenizer", min(sum(sizes.values()), TOKENIZER_SAMPLE_BYTES)) as advance:
            if (tokenizer := saved_tokenizer(folder)) is None:
                tokenizer = TRAINERS[kind](self.sample(TOKENIZER_SAMPLE_BYTES, advance), vocab_size)
                tokenizer.save(folder)
                write_atomically(record, json.dumps({"folder": folder.name, "shards": list(sizes)}))
        return tokenizer

    def sample(self, room: int, advance: Callable[[int], None] = lambda size: None) -> Iterator[str]:
        """The opening of each file's training text. Topics share the sample equally, as far as they can fill it."""
        sized = sorted(((sum(s.bytes for s in t.shards), t) for t in self.topics), key=lambda pair: pair[0])
        for number, (size, topic) in enumerate(sized):
            share = min(size, room // (len(sized) - number))
            room -= share
            cuts = self.holdout.cuts(topic.shards)
            owed = 0.0
            for file in topic.surveys:
                owed += share * sum(shard.bytes for shard in file.shards) / size
                pieces = read_pieces(file.path)
                for ends in (next(cuts)[:, 0] for _ in file.shards):
                    for end in ends:
                        if owed <= 0 or (piece := next(pieces, None)) is None:
                            break
                        yield piece.text.encode()[:end].decode(errors="ignore")
                        owed -= end
                        advance(int(end))

    def streams(self, tokenizer: Tokenizer) -> list[Streams]:
        """Each topic's tokens, tokenising whatever the cache lacks."""
        cache = TokenCache(self.cache, tokenizer)
        shards = [shard for topic in self.topics for shard in topic.shards]
        if missing := [shard for shard in shards if not cache.holds(shard)]:
            size = sum(shard.bytes for shard in missing)
            log.info("Tokenising %d of %d shards (%.1f MB).", len(missing), len(shards), size / 1e6)
            with self._working("Tokenising", size) as advance:
                cache.fill([file for topic in self.topics for file in topic.surveys], advance)
        return [split_streams(cache, topic.shards, self.holdout.cuts(topic.shards)) for topic in self.topics]

    def share_trained_on(self, other: "Corpus") -> float:
        """The share of a much smaller corpus's bytes whose documents are training text here."""
        pieces = np.concatenate([shard.pieces() for topic in other.topics for shard in topic.shards])
        seen = np.zeros(len(pieces), bool)
        for topic in self.topics:
            for shard, cuts in zip(topic.shards, self.holdout.cuts(topic.shards), strict=True):
                seen |= np.isin(pieces["key"], shard.pieces()["key"][cuts[:, 0] > 0])
        return float(pieces["bytes"][seen].sum() / pieces["bytes"].sum())


class Whole(NamedTuple):
    corpus: Corpus
    stream: Stream
    fingerprint: str
    """Of its text, wherever that lies."""


def whole(path: str | Path, tokenizer: Tokenizer, fields: Fields) -> Whole:
    """All of a corpus as one stream, to score or to aim at."""
    corpus = Corpus(path, Holdout(0, 0), fields=fields)
    corpus.streams(tokenizer)
    shards = [shard for topic in corpus.topics for shard in topic.shards]
    stream = split_streams(TokenCache(corpus.cache, tokenizer), shards, corpus.holdout.cuts(shards)).train
    return Whole(corpus, stream, digest([shard.digest for shard in shards]))
