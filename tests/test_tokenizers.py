import inspect
import json
from pathlib import Path

import pytest
import sentencepiece
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from test_fast_tokens import AWKWARD

from selftaught import UserError
from selftaught.language.sentencepiece_export import as_tokenizer_json
from selftaught.language.tokenizer import SENTENCEPIECE_FILE, load_tokenizer, losses
from selftaught.language.tokenizer_training import TRAINERS

pytestmark = pytest.mark.quick
TEXT = inspect.getsource(json.decoder) + inspect.getsource(json.encoder) + "el año pasado, ▁ según él\n" * 5
TRAINED = {name: train([TEXT], 500) for name, train in TRAINERS.items()}
# The original's options, at a size that trains in a moment.
ORIGINAL = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "split_digits": True,
    "pad_id": 0,
    "eos_id": 1,
    "bos_id": 2,
    "unk_id": 3,
    "control_symbols": ["<mask>"],
    "user_defined_symbols": ["\t", "==", "->", "**", '"""', "▁" * 4],
}


def sentencepiece_model(**options):
    lines = iter(TEXT.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix="sp", vocab_size=500, minloglevel=2, **options
    )
    return "sp.model"


@pytest.mark.parametrize("kind", TRAINED)
@given(text=AWKWARD)
@example(text="  def f():\n\t\treturn '▁ ▁▁▁▁ <|endoftext|> </s> <0xC3> 🙂'\r\n\n        \0")
def test_trained_tokenizers_round_trip_any_text_and_count_its_bytes(kind, text):
    tokenizer = TRAINED[kind]
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.end_id not in ids
    escaped = text.count("\ufdd0") + text.count("\ufdd1")
    assert tokenizer.byte_lengths[ids].sum() == len(text.encode()) + escaped * (kind == "sentencepiece")
    assert losses(tokenizer, [text]) == []


def test_characters_are_one_token_each_and_bpe_compresses():
    assert len(TRAINED["characters"].encode("según él\n")) == 9
    assert len(TRAINED["bpe"].encode(TEXT)) < len(TEXT) / 2


@pytest.mark.parametrize("kind", TRAINED)
def test_training_is_reproducible_and_quiet(kind, capfd):
    assert TRAINERS[kind]([TEXT], 500).files == TRAINED[kind].files
    assert capfd.readouterr() == ("", "")


def test_a_trained_sentencepiece_model_has_the_original_s_ids_and_symbols():
    model = sentencepiece.SentencePieceProcessor(model_proto=TRAINED["sentencepiece"].files[SENTENCEPIECE_FILE])
    assert (model.pad_id(), model.eos_id(), model.bos_id(), model.unk_id(), len(model)) == (0, 1, 2, 3, 500)
    assert all(model.is_control(model.piece_to_id(name)) for name in ("<pad>", "<mask>"))
    symbols = "\t,==,!=,<=,>=,+=,-=,*=,/=,->,=>,::,//,**,&&,||,...,..=,```".split(",")  # noqa: SIM905
    for symbol in [*symbols, '"' * 3, "'" * 3, " " * 4, " " * 8, " " * 12]:
        assert model.encode(f"a{symbol}b", out_type=str) == ["a", symbol.replace(" ", "▁"), "b"]
    assert model.encode("2025", out_type=str) == list("2025")


@given(st.lists(AWKWARD, max_size=4))
def test_a_document_has_the_same_sentencepiece_tokens_whole_or_in_lines(lines):
    tokenizer, lines = TRAINED["sentencepiece"], [f"{line}\n" for line in lines]
    assert tokenizer.encode("".join(lines)) == tokenizer.encode_flat(lines)[0].tolist()


@pytest.mark.parametrize(
    ("texts", "vocab_size"),
    [
        ([], 2048),
        (["\n\0▁"], 2048),
        (["one word"], 10_000_000),
        (["a" * 20_000], 400),
        ([TEXT], 288),
        (["".join(map(chr, range(0x4E00, 0x5E00)))], 400),
    ],
    ids=["nothing", "no letter", "far too large", "one long line", "the least", "more characters than tokens"],
)
def test_sentencepiece_trains_on_any_text(texts, vocab_size, caplog):
    with caplog.at_level("INFO", "selftaught"):
        tokenizer = TRAINERS["sentencepiece"](texts, vocab_size)
    assert tokenizer.vocab_size <= vocab_size
    assert ("yields only" in caplog.text) == (tokenizer.vocab_size < vocab_size)
    assert tokenizer.decode(tokenizer.encode(text := " a  丁\t▁▁ \r\n")) == text


@pytest.mark.parametrize(("vocab_size", "message"), [(287, "needs 288"), (10**9, "the limit is")])
def test_an_impossible_vocab_size_is_refused(vocab_size, message):
    with pytest.raises(UserError, match=message):
        TRAINERS["sentencepiece"]([TEXT], vocab_size)


@pytest.mark.parametrize(
    ("options", "lost"),
    [
        (ORIGINAL, "changes 3 of 5 spaces in"),
        ({}, "changes 2 of 2 newlines, 3 of 5 spaces, 1 of 1 tabs, 1 other character ('中') in"),
    ],
)
def test_what_a_model_from_elsewhere_drops_is_counted(options, lost):
    tokenizer = load_tokenizer(sentencepiece_model(**options))
    (note,) = losses(tokenizer, ["if x:\n    a\n\t中", "it"])
    assert lost in note
    assert losses(tokenizer, ["the string"]) == []


def test_a_run_reports_a_model_that_drops_spaces_and_trains_one_that_does_not(cli, fit):
    short = [*fit, "--trainer.max_steps", 1, "--data.tokenizer"]
    assert "spaces in a sample" in cli(*short, sentencepiece_model(**ORIGINAL), "--run_dir", "lossy").err
    assert "drops" not in cli(*short, "sentencepiece", "--run_dir", "run").err
    model = sentencepiece.SentencePieceProcessor(model_file="run/tokenizer/tokenizer.model")
    assert model.decode(model.encode(text := "  def f():\n\n\t ▁▁▁▁")) == text


@pytest.mark.parametrize(
    "options",
    [ORIGINAL, ORIGINAL | {"remove_extra_whitespaces": False}, {"model_type": "unigram"}, {"model_type": "bpe"}],
)
def test_a_sentencepiece_model_gives_its_own_ids_here_and_in_transformers(options):
    reference = sentencepiece.SentencePieceProcessor(model_file=sentencepiece_model(**options))
    tokenizer = load_tokenizer("sp.model")
    assert tokenizer.end_id == reference.eos_id()
    as_tokenizer_json(tokenizer).save(Path("exported"))
    exported = transformers.AutoTokenizer.from_pretrained("exported")
    for text in ['def f(x) -> int:\n    """Doc."""\n\treturn x**2 == 10', " el año  pasado 🙂 ", "the string object"]:
        ids = reference.encode(text)
        assert tokenizer.encode(text) == exported(text)["input_ids"] == ids
        if options.get("byte_fallback"):
            assert tokenizer.decode(ids) == exported.decode(ids) == reference.decode(ids)


@pytest.mark.slow
def test_a_hugging_face_tokenizer():
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "def año():\n    return 🙂"
    tokenizer, reference = load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    assert tokenizer.encode(text) == reference(text)["input_ids"]
    assert tokenizer.end_id == reference.eos_token_id
    assert tokenizer.byte_lengths[tokenizer.encode(text)].sum() == len(text.encode())


@pytest.mark.parametrize("name", ["missing.model", "junk.model", "junk.json", "./missing", "./empty"])
def test_what_is_no_tokenizer_is_refused_by_name(name):
    Path("junk.model").write_text("junk")
    Path("junk.json").write_text("{}")
    Path("empty").mkdir()
    with pytest.raises(UserError, match=name):
        load_tokenizer(name)
