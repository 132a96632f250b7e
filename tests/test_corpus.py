"""Holding out, packing and the token cache."""

import json
import os
import resource
import threading
import uuid
from functools import lru_cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from selftaught.language import survey
from selftaught.language.batches import IGNORED, HeldOutBatches
from selftaught.language.corpus import Corpus
from selftaught.language.holdout import Holdout
from selftaught.language.store.workshop import Workshop
from selftaught.language.token_cache import TokenCache
from selftaught.language.tokenizer_training import train_bpe, train_characters

pytestmark = pytest.mark.quick
HOLDOUT = Holdout(0.1, 0.1)
CHARACTERS = train_characters([], 300)


def write(path, texts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def tokens_of(stream):
    return stream.read(0, len(stream)).tolist()


def documents_of(stream, tokenizer=CHARACTERS):
    tokens = np.array(tokens_of(stream), int)
    parts = np.split(tokens, np.flatnonzero(tokens == tokenizer.end_id) + 1)
    return [tokenizer.decode(part.tolist()) for part in parts if len(part)]


def numbered(count, word="document"):
    return [f"{word} number {index} " * 3 for index in range(count)]


@pytest.fixture
def tokenised(monkeypatch):
    """The shards that get tokenised, with shards made small."""
    monkeypatch.setattr(survey, "SHARD_CHARACTERS", 2000)
    done, original = [], TokenCache._tokenise

    def counting(self, shard):
        original(self, shard)
        done.append(shard.digest)

    monkeypatch.setattr(TokenCache, "_tokenise", counting)
    return done


@settings(max_examples=40)
@given(st.lists(st.text(min_size=1, max_size=60).filter(str.strip), min_size=1, max_size=40))
def test_every_token_lands_in_exactly_one_part(monkeypatch, texts):
    monkeypatch.setattr(survey, "SHARD_CHARACTERS", 100)
    (streams,) = Corpus(write(f"{uuid.uuid4().hex}.jsonl", texts), HOLDOUT).streams(CHARACTERS)
    expected = [token for text in texts for token in [*CHARACTERS.encode(text), CHARACTERS.end_id]]
    assert sorted(token for stream in streams for token in tokens_of(stream)) == sorted(expected)


@pytest.mark.parametrize("count", [6, 10, 400])
def test_several_documents_are_held_out_whole_and_copies_stay_together(count):
    texts = numbered(count)
    (streams,) = Corpus(write("a.jsonl", texts * 2), HOLDOUT).streams(CHARACTERS)
    train, validation, test = (set(documents_of(stream)) for stream in streams)
    assert train | validation | test == set(texts)
    assert len(train) + len(validation) + len(test) == count
    assert 0.05 < len(validation) / count < 0.35
    assert 0.05 < len(test) / count < 0.35


def test_one_document_gives_up_its_end():
    text = "".join(f"line {index}\n" for index in range(30_000))
    Path("a.txt").write_text(text)
    (streams,) = Corpus("a.txt", Holdout(0.05, 0.1)).streams(CHARACTERS)
    train, validation, test = (CHARACTERS.decode(tokens_of(stream)) for stream in streams)
    assert test == text[int(0.9 * len(text)) :]
    assert train + validation + test == text
    assert len(validation) == int(0.05 * len(text))


def test_copies_of_a_long_document_give_up_the_same_end():
    text = "".join(f"line {index}\n" for index in range(20_000))
    (streams,) = Corpus(write("a.jsonl", [text, text]), HOLDOUT).streams(CHARACTERS)
    assert documents_of(streams.test) == [text[int(0.9 * len(text)) :]] * 2
    assert "line 19999" not in CHARACTERS.decode(tokens_of(streams.train))


def test_a_new_file_moves_no_document_between_parts():
    write("books/topic/a.jsonl", numbered(3000))
    (before,) = Corpus("books", HOLDOUT).streams(CHARACTERS)
    write("books/topic/0.jsonl", numbered(500, "other"))
    (after,) = Corpus("books", HOLDOUT).streams(CHARACTERS)
    for old, new in zip(before, after, strict=True):
        assert set(documents_of(old)) < set(documents_of(new))


@pytest.mark.parametrize("single", [True, False])
def test_the_tokenizer_is_trained_on_the_training_text_alone(single):
    texts = [f"{chr(0x4E00 + index)} " * 9 for index in range(200)]
    texts = ["".join(texts)] if single else texts
    corpus = Corpus(write("a.jsonl", texts), HOLDOUT)
    (streams,) = corpus.streams(CHARACTERS)
    expected = train_bpe([text.rstrip("\ufffd") for text in documents_of(streams.train)], 900)
    assert corpus.trained_tokenizer("bpe", 900).files == expected.files != train_bpe(texts, 900).files


def test_a_new_or_changed_file_costs_only_itself(tokenised):
    def prepare(**options):
        tokenised.clear()
        corpus = Corpus("books", HOLDOUT)
        corpus.streams(corpus.trained_tokenizer("bpe", 300, **options))
        return {each.topic: sum(shard.digest in tokenised for shard in each.survey.shards) for each in corpus.sources}

    write("books/a.jsonl", numbered(200))
    write("books/b.jsonl", numbered(20, "before"))
    assert prepare() == {"a": 6, "b": 1}
    os.utime("books/a.jsonl")
    assert prepare() == {"a": 0, "b": 0}
    write("books/b.jsonl", numbered(20, "behind"))
    write("books/c.jsonl", numbered(20, "new"))
    assert prepare() == {"a": 0, "b": 1, "c": 1}
    write("books/a.jsonl", numbered(201))
    assert prepare() == {"a": 1, "b": 0, "c": 0}
    assert prepare(retrain=True) == {"a": 6, "b": 1, "c": 1}


def test_tokenising_goes_on_where_it_stopped_and_mends_damaged_entries(tokenised):
    expected = tokens_of(Corpus(write("a.jsonl", numbered(200)), HOLDOUT).streams(CHARACTERS)[0].train)
    first, second, *_ = (path for path in Path("cache").glob("*/tokens/*/*/*"))
    first.unlink()
    os.truncate(second, 10)
    os.truncate(next(Path("cache").glob("*/surveys/*/*")), 30)
    tokenised.clear()
    assert tokens_of(Corpus("a.jsonl", HOLDOUT).streams(CHARACTERS)[0].train) == expected
    assert sorted(tokenised) == sorted([first.name, second.name])


def test_a_guessed_encoding_is_noted_on_cached_runs_too(monkeypatch):
    text = "¿Dónde está el niño? Salió por la mañana.\n"
    Path("a.txt").write_bytes(text.encode("cp1252"))
    first = Corpus("a.txt", HOLDOUT)
    assert first.topics[0].splits[0].bytes == len(text.encode())
    assert "read as Windows-1252" in first.notes[0]
    monkeypatch.setattr(survey, "read_pieces", None)
    assert Corpus("a.txt", HOLDOUT).notes == first.notes


def test_a_process_waits_for_the_one_that_is_tokenising(tokenised):
    corpus = Corpus(write("a.jsonl", numbered(20)), HOLDOUT)
    lock = Workshop(corpus.root, corpus.cache).lock("tokenising", 0, 1)
    assert lock.acquire()
    waiting = threading.Thread(target=corpus.streams, args=[CHARACTERS])
    waiting.start()
    waiting.join(0.5)
    assert waiting.is_alive()
    assert not tokenised
    lock.release()
    waiting.join()
    assert tokenised


def test_more_shards_than_open_files(monkeypatch):
    monkeypatch.setattr(survey, "SHARD_CHARACTERS", 1)
    assert TokenCache.tokens.cache_parameters()["maxsize"] <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] / 4
    monkeypatch.setattr(TokenCache, "tokens", lru_cache(128)(TokenCache.tokens.__wrapped__))
    (streams,) = Corpus(write("a.jsonl", numbered(400)), HOLDOUT).streams(CHARACTERS)
    before = len(os.listdir("/dev/fd"))
    assert len(documents_of(streams.train)) > 256
    assert len(os.listdir("/dev/fd")) - before <= 128


@pytest.mark.parametrize("context", [7, 16, 5000])
def test_a_pass_of_shuffled_windows_covers_the_topic_once(context):
    text = "".join(map(chr, range(0x400, 0x400 + 1000)))
    tokenizer = train_characters([text], 2000)
    Path("a.txt").write_text(text)
    train = Corpus("a.txt", Holdout(0, 0)).streams(tokenizer)[0].train
    count = max(1, len(train) // context)
    passes = [[train.shuffled_window(lap * count + n, context, [1]) for n in range(count)] for lap in range(2)]
    for windows in passes:
        assert {len(window) for window in windows} == {context + 1}
        assert len(set(np.concatenate([window[1:] for window in windows]))) == min(len(train), count * context)
    assert not np.array_equal(*passes)


@pytest.mark.parametrize("ranks", [1, 2, 50])
def test_ranks_score_each_held_out_token_once_in_equally_many_batches(library, ranks):
    streams = [topic.test for topic in Corpus(library, HOLDOUT).streams(CHARACTERS)]
    shares = [list(HeldOutBatches(streams, 32, None, 4, rank, ranks)) for rank in range(ranks)]
    assert len({len(share) for share in shares}) == 1
    for topic, stream in enumerate(streams):
        targets = np.concatenate([b.targets[b.topics == topic].flatten() for share in shares for b in share])
        assert sorted(targets[targets != IGNORED]) == sorted(tokens_of(stream)[1:])
