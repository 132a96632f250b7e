import inspect
import json
from pathlib import Path

import pytest
import sentencepiece
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from selftaught import UserError
from selftaught.language.sentencepiece_export import as_tokenizer_json
from selftaught.language.tokenizer import load_tokenizer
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
@given(text=st.text())
@example(text="  def f():\n\t\treturn '▁ <|endoftext|> <0xC3> 🙂'\r\n\n        \0")
def test_trained_tokenizers_round_trip_any_text_and_count_its_bytes(kind, text):
    tokenizer = TRAINED[kind]
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.end_id not in ids
    assert tokenizer.byte_lengths[ids].sum() == len(text.encode())


def test_characters_are_one_token_each_and_bpe_compresses():
    assert len(TRAINED["characters"].encode("según él\n")) == 9
    assert len(TRAINED["bpe"].encode(TEXT)) < len(TEXT) / 2


def test_training_is_reproducible():
    assert TRAINERS["bpe"]([TEXT], 500).files == TRAINED["bpe"].files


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
