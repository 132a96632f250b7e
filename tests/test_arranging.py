"""The same documents make the same streams in any layout, and a corpus's own splits are kept."""

import json
import random
import shutil
import uuid
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import Table, parquet
from support import assert_same_run
from test_corpus import CHARACTERS, HOLDOUT, documents_of, numbered, tokens_of, write

from selftaught import UserError
from selftaught.language import documents, survey
from selftaught.language.corpus import Corpus, whole
from selftaught.language.holdout import Holdout
from selftaught.language.reading.fields import Fields
from selftaught.language.store import ledger

pytestmark = pytest.mark.quick
BY_SOURCE = Fields(topic="meta.source")


def shards(folder, topics, count, seed=0):
    """Shuffled, in JSON and parquet by turns."""
    records = [{"text": text, "meta": {"source": name}} for name, texts in topics.items() for text in texts]
    random.Random(seed).shuffle(records)
    Path(folder).mkdir(exist_ok=True)
    for number in range(min(count, len(records))):
        if number % 2:
            parquet.write_table(Table.from_pylist(records[number::count]), f"{folder}/{number}.parquet")
        else:
            Path(folder, f"{number}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records[number::count]))
    return folder


def outcome(corpus):
    streams = zip(corpus.topics, corpus.streams(CHARACTERS), strict=True)
    return [(topic.name, topic.fingerprint, [*map(tokens_of, parts)]) for topic, parts in streams], [*corpus.sample(99)]


class ByInitial:
    identity = "initials"

    def __call__(self, texts):
        return [text[0] for text in texts]


TEXTS = st.lists(st.text("ab\né", min_size=1, max_size=30).filter(str.strip), min_size=1, max_size=12)


@settings(max_examples=20)
@given(st.dictionaries(st.sampled_from(["a", "a-b", "B"]), TEXTS, min_size=1), st.integers(1, 4), st.integers(1, 9))
def test_folders_and_shuffled_shards_are_the_same_corpus(monkeypatch, topics, count, size):
    """With pieces, shards and chunks so small that documents share their openings and straddle every boundary."""
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 2)
    monkeypatch.setattr(survey, "SHARD_CHARACTERS", 500)
    monkeypatch.setattr(ledger, "CHUNK_ROWS", 500)
    folder = uuid.uuid4().hex
    for name, texts in topics.items():
        write(f"{folder}/{name}.jsonl", texts + texts[:2])
    expected = outcome(Corpus(folder, HOLDOUT))
    monkeypatch.setattr(survey, "SHARD_CHARACTERS", 10 * size)
    monkeypatch.setattr(ledger, "CHUNK_ROWS", size)
    mixed = shards(f"{folder}-mixed", {name: texts + texts[:2] for name, texts in topics.items()}, count)
    assert outcome(Corpus(mixed, HOLDOUT, fields=BY_SOURCE)) == expected
    everything = documents_of(whole(mixed, CHARACTERS, Fields()).stream)
    assert sorted(everything) == sorted(text for texts in topics.values() for text in texts + texts[:2])


def test_text_files_are_the_same_documents_as_records():
    book = "".join(f"línea {index}\n" for index in range(9000))
    topics = {"long": [book, book[:70_000], "y" * 140_000], "short": numbered(3)}
    for name, texts in topics.items():
        Path("files", name).mkdir(parents=True)
        for letter, text in zip("xyz", texts, strict=True):
            Path("files", name, f"{letter}.txt").write_text(text)
    assert outcome(Corpus("files", HOLDOUT)) == outcome(Corpus(shards("mixed", topics, 2), HOLDOUT, fields=BY_SOURCE))


def test_a_run_goes_on_to_the_same_weights_when_its_corpus_is_sharded_anew(cli, fit, library):
    fit = [*fit, "--data.total_steps", 6]
    cli(*fit, "--run_dir", "folders")
    topics = {path.stem: [json.loads(line)["text"] for line in path.open()] for path in library.iterdir()}
    shutil.rmtree("cache")
    fit += ["--data.corpus", "mixed", "--data.topic_field", "meta.source", "--run_dir", "shards"]
    shards("mixed", topics, 2)
    cli(*fit, "--trainer.max_steps", 3)
    shutil.rmtree("mixed")
    shards("mixed", topics, 5, seed=1)
    cli(*fit)
    assert_same_run("folders", "shards")


def test_an_index_keeps_its_order():
    for name in "ab":
        write(f"books/{name}.jsonl", numbered(5, name))
    Path("books/index.json").write_text(json.dumps({"all": [{"name": n, "file": f"{n}.jsonl"} for n in "ba"]}))
    assert [topic.name for topic in Corpus("books", HOLDOUT).topics] == ["b", "a"]


def test_a_labeller_sees_each_document_once_and_its_topic_holds_for_all_of_it(monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 4)
    monkeypatch.setattr(survey, "SHARD_CHARACTERS", 30)
    texts = {"x": numbered(9, "x"), "y": numbered(5, "y")}
    corpus = Corpus(write("a.jsonl", texts["y"] + texts["x"]), Holdout(0, 0), labeller=ByInitial())
    streams = zip(corpus.topics, corpus.streams(CHARACTERS), strict=True)
    assert {topic.name: sorted(documents_of(parts.train)) for topic, parts in streams} == texts


def test_copies_of_a_document_are_scattered():
    (streams,) = Corpus(write("a.jsonl", ["again"] * 30 + numbered(300)), Holdout(0, 0)).streams(CHARACTERS)
    places = [place for place, text in enumerate(documents_of(streams.train)) if text == "again"]
    assert len(places) == 30
    assert places[-1] - places[0] > 200


def test_a_sample_is_of_training_text_and_topics_share_it():
    corpus = Corpus(shards("mixed", {"a": numbered(900, "a"), "b": numbered(90, "b")}, 3), HOLDOUT, fields=BY_SOURCE)
    sample, trained = list(corpus.sample(2000)), [documents_of(each.train) for each in corpus.streams(CHARACTERS)]
    for name, texts in zip("ab", trained, strict=True):
        own = [text for text in sample if text[0] == name]
        assert 800 < sum(map(len, own)) <= 1000
        assert set(own[:-1]) <= set(texts)


@pytest.mark.parametrize("files", [1, 50])
def test_too_many_topics_are_refused_before_all_is_read(monkeypatch, files):
    monkeypatch.setattr(survey, "TOPIC_LIMIT", 20)
    monkeypatch.setattr(survey, "SHARD_PIECES", 10)
    read, original = [], survey.read_pieces
    monkeypatch.setattr(survey, "read_pieces", lambda *given: (read.append(p) or p for p in original(*given)))
    with pytest.raises(UserError, match=r"topic_field meta\.source gives more than 20 topics"):
        Corpus(shards("mixed", {str(n): ["text"] for n in range(500)}, files), HOLDOUT, fields=BY_SOURCE)
    assert len(read) == 30


# Splits


def hub(**splits):
    Path("hub/data").mkdir(parents=True, exist_ok=True)
    for split, topics in splits.items():
        records = [{"text": text, "meta": {"source": name}} for name, texts in topics.items() for text in texts]
        parquet.write_table(Table.from_pylist(records), f"hub/data/{split}-00000-of-00001.parquet")
    return "hub"


def test_a_split_is_kept_whole_and_a_missing_one_is_cut_from_train():
    train, test = numbered(200), numbered(30, "ñandú")
    corpus = Corpus(hub(train={"a": train}, test={"a": test}), HOLDOUT, fields=BY_SOURCE)
    found = [documents_of(stream) for stream in corpus.streams(CHARACTERS)[0]]
    assert (sorted(found[0] + found[1]), sorted(found[2])) == (sorted(train), sorted(test))
    assert 10 < len(found[1]) < 40
    assert "all its splits are taken together" in whole("hub", CHARACTERS, Fields()).corpus.notes[0]
    assert "ñ" not in corpus.trained_tokenizer("characters", 300).pieces


def test_records_that_are_all_of_one_held_out_split_are_trained_on():
    Path("a.jsonl").write_text("".join(json.dumps({"text": text, "split": "test"}) + "\n" for text in numbered(50)))
    corpus = Corpus("a.jsonl", HOLDOUT)
    assert all(corpus.arranged(ledger.Arrangement(pooled=True)).streams(CHARACTERS)[0])
    assert "that field is not used" in corpus.notes[0]


def test_a_tokenizer_is_not_kept_once_its_text_has_become_a_test_split():
    hub(train={"a": numbered(400)})
    moved = Path("hub/data/train-00001-of-00002.jsonl")
    write(moved, numbered(30, "ñandú"))
    assert "ñ" in Corpus("hub", HOLDOUT).trained_tokenizer("characters", 300).pieces
    moved.rename("hub/data/test-00000-of-00001.jsonl")
    assert "ñ" not in Corpus("hub", HOLDOUT).trained_tokenizer("characters", 300).pieces


def test_what_is_amiss_with_splits_is_reported(cli, fit):
    a, b = numbered(100, "a"), numbered(100, "b")
    hub(train={"a": a, "b": b}, validation={"a": ["new"], "b": ["newer"]}, test={"a": b[:40], "c": ["alone"] * 2})
    for _ in range(2):  # the second time from the cache
        said = cli("prepare", *fit[1:], "--data.corpus", "hub", "--data.topic_field", "meta.source").err
        assert "topic 'c': skipped, it is only in a held-out split" in said
        assert "Some test documents also stand in the training text, so scores are too good: 3" in said
        assert "Some validation" not in said
        assert "validation_fraction is not used" in said
        assert "test_fraction applies only to the topics that have none: b." in said


def test_a_child_hears_that_a_test_split_trained_its_parent(cli, fit):
    write("plain.jsonl", texts := numbered(200))
    fit = [*fit, "--trainer.max_steps", 1]
    cli(*fit, "--data.corpus", "plain.jsonl", "--run_dir", "parent")
    hub(train={"a": texts[:150]}, test={"a": texts[150:]})
    child = cli(*fit, "--data.corpus", "hub", "--model.init_from", "parent", "--run_dir", "child")
    assert "held-out text was training text" in child.err
