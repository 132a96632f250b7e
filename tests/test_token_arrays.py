"""Corpora that are tokenised already."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import latest_result, same_weights
from test_corpus import CHARACTERS, HOLDOUT, tokens_of

from selftaught import UserError
from selftaught.language.corpus import Corpus, whole
from selftaught.language.reading.fields import Fields
from selftaught.language.reading.token_arrays import NotTokensError, character_tokenizer, inspected

pytestmark = pytest.mark.quick
IDS = np.random.default_rng(0).integers(257, size=200_000)


def saved(name, ids, head=b""):
    Path(name).parent.mkdir(exist_ok=True)
    np.save(name, ids) if name.endswith(".npy") else Path(name).write_bytes(head + ids.tobytes())
    return name


def llmc(mark, count):
    return np.array([mark, 1, count] + [0] * 253, "<i4").tobytes()


@pytest.mark.parametrize(
    ("name", "ids", "head"),
    [
        *((name, IDS.astype(kind), b"") for name in ("a.npy", "a.bin") for kind in ("u2", "u4", "i4", "i8")),
        ("a.npy", IDS.astype(">u2").reshape(-1, 100), b""),
        ("a.bin", IDS.astype("u2"), llmc(20240520, len(IDS))),
        ("a.bin", IDS.astype("u4"), llmc(20240801, len(IDS))),
    ],
    ids=lambda each: str(getattr(each, "dtype", len(each))),
)
def test_an_array_gives_up_its_end_and_is_never_copied(name, ids, head):
    (streams,) = Corpus(saved(name, ids, head), HOLDOUT).streams(CHARACTERS)
    assert [*map(tokens_of, streams)] == [part.tolist() for part in np.split(IDS, [160_000, 180_000])]
    assert sum(path.stat().st_size for path in Path("cache").rglob("*") if path.is_file()) < 5000
    assert tokens_of(whole(name, CHARACTERS, Fields()).stream) == IDS.tolist()


@given(
    st.sampled_from([4, 65, 257, 32_000, 50_257, 65_536, 128_256, 262_144]),
    st.sampled_from(["<u2", "<u4", "<i8"]),
    st.integers(200, 999),
)
def test_the_width_of_a_bare_file_is_found(vocabulary, kind, count):
    ids = np.random.default_rng(count).integers(vocabulary, size=count).astype(kind)
    assert np.array_equal(inspected(Path(saved("a.bin", ids)), pytest.fail).map(), ids)


def test_megatrons_index_gives_the_type():
    saved("a.bin", ids := np.array([1, 0, 2, 0], "u2"))
    Path("a.idx").write_bytes(b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + b"\x08")
    assert np.array_equal(inspected(Path("a.bin"), pytest.fail).map(), ids)
    Path("a.idx").write_bytes(b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + b"\x07")
    with pytest.raises(NotTokensError, match="not integers"):
        inspected(Path("a.bin"), pytest.fail)


@pytest.mark.parametrize(
    ("name", "ids", "head", "message"),
    [
        ("a.npy", IDS + 1, b"", "holds the id 257, and the tokenizer's run from 0 to 256"),
        ("a.npy", np.append(IDS, -100), b"", "holds the id -100"),
        ("a.npy", IDS / 2, b"", "float64; token ids are integers"),
        ("a.npy", np.array([[1], None], object), b"", "not an array of numbers"),
        ("a.npy", IDS.reshape(2, 2, -1), b"", "3 dimensions"),
        ("a.npy", IDS.reshape(2, -1).T, b"", "stored by columns"),
        ("a.npy", IDS[:0], b"", "empty"),
        ("a.bin", IDS.astype("f4"), b"", "type was guessed as uint16"),
        ("a.bin", IDS.astype("u2"), b"x", "cut short"),
        ("a.bin", IDS[:0], b"Some text. " * 20, "text or single bytes"),
        ("a.bin", IDS.astype("u2"), llmc(20240520, 5), "llm.c header"),
        ("a.bin", IDS.astype("u2"), llmc(20240522, 5), "not training data"),
        ("a.bin", IDS.astype("u2"), b"MMIDIDX\0\0\0", "a binary file"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_no_array_of_these_tokens_is_refused(name, ids, head, message):
    with pytest.raises(UserError, match=message):
        Corpus(saved(name, ids, head), HOLDOUT).streams(CHARACTERS)


def test_padding_and_an_unlikely_tokenizer_are_reported():
    corpus = Corpus(saved("a.npy", np.pad(IDS.reshape(-1, 100) % 20, [(0, 0), (0, 9)])), HOLDOUT)
    assert "padding" in corpus.notes[0]
    assert "no id above 19" in corpus.packed(CHARACTERS).notes[0]


def test_nanogpts_folder_trains_as_it_is_and_a_change_is_noticed(cli, fit):
    fit = [*fit, "--data.corpus", "char", "--data.total_steps", 4]
    saved("char/train.bin", train := (IDS[:5000] % 26).astype("u2"))
    saved("char/val.bin", np.full(300, 26, "u2"))
    Path("char/input.txt").write_text("the text that both were made from")
    assert "Set --data.tokenizer to the one that made it" in cli(*fit, status=2).err
    assert "Leave clusters out" in cli(*fit, "--data.clusters", 2, status=2).err
    itos = dict(enumerate("abcdefghijklmnopqrstuvwxyz\n"))
    Path("char/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 27, "itos": itos}))
    assert "4,500 training, 300 validation and 500 test tokens; a vocabulary of 27" in cli(*fit, "--run_dir", "a").err
    with pytest.raises(UserError, match="are of its characters"):
        whole("char", CHARACTERS, Fields())
    cli("test", "--run_dir", "a")
    assert latest_result("a")["test/tokens"] == 499
    fit += ["--data.tokenizer", "char/meta.pkl", "--run_dir", "b"]
    cli(*fit, "--trainer.max_steps", 2)
    before = os.stat("char/train.bin")
    saved("char/train.bin", train[::-1])
    os.utime("char/train.bin", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "changed since the checkpoint: char" in cli(*fit, status=2).err
    saved("char/train.bin", train.astype("u4"))
    cli(*fit)
    assert same_weights("a", "b")


def test_a_vocabulary_file_loads_no_objects():
    Path("meta.pkl").write_bytes(pickle.dumps({"itos": {0: Path("a")}}))
    with pytest.raises(UserError, match=r"would load pathlib.*only plain data"):
        character_tokenizer(Path("meta.pkl"))
