"""A SentencePiece model's export treats text as the model does, and `predict` continues a prompt as the export does."""

import io
import random
import tempfile
import unicodedata
from functools import cache
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from test_tokenizers import ORIGINAL, TEXT, TRAINED

from selftaught import UserError
from selftaught.language import Decoder
from selftaught.language.export import as_exported, export_network
from selftaught.language.generation import continue_text
from selftaught.language.networks.base import Network, Output
from selftaught.language.tokenizer import JSON_FILE, SENTENCEPIECE_FILE, load_tokenizer, tokenizer_from_files

pytestmark = pytest.mark.quick
BYTES = {"byte_fallback": True}
OPTIONS = {
    "the original's": ORIGINAL | {"user_defined_symbols": ["\t", "==", " " * 4, " " * 8]},
    "no prefix": ORIGINAL | {"add_dummy_prefix": False, "remove_extra_whitespaces": False},
    "suffix": ORIGINAL | {"treat_whitespace_as_suffix": True},
    "no end": {"normalization_rule_name": "identity", "bos_id": -1, "eos_id": -1},
    "characters": {"model_type": "char", "normalization_rule_name": "identity"},
    "unigram": {"user_defined_symbols": ["\n", "\t", "==", "<sep>"], **BYTES},
    "folded": {"model_type": "bpe", "normalization_rule_name": "nmt_nfkc_cf", "remove_extra_whitespaces": False},
}
MODELS = ["trained", *OPTIONS, pytest.param("t5", marks=pytest.mark.slow)]
PARTS = [
    *"   \n\t\0▁01A🙂éﬁ\uff21\xa0\u3000¨한中\u200b\u200d\ufdd0\ufdd1",
    *("\r\n", "    ", "the", "self", " return", "==", "</s>", "<s>", "<unk>", "<0x41>", "<sep>", "™\ufe0f", "ｶﾞ"),
    *("\u0628\u0651\u064e", unicodedata.normalize("NFD", "é한ệが")),
]


@cache
def made(name):
    if name == "trained":
        return TRAINED["sentencepiece"]
    if name == "t5":
        return load_tokenizer(hf_hub_download("google-t5/t5-small", "spiece.model"))
    model = io.BytesIO()
    options = {"vocab_size": 500, "hard_vocab_limit": False, "minloglevel": 2} | OPTIONS.get(name, {"model_type": name})
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXT.splitlines()), model_writer=model, **options)
    return tokenizer_from_files({SENTENCEPIECE_FILE: model.getvalue()})


@cache
def exported(name):
    """A network whose next token is as good as random, and its export's model and tokenizer."""
    torch.manual_seed(0)
    network = Decoder(layers=1, width=16, heads=2).build(made(name), 256).eval()
    for weight in network.parameters():
        torch.nn.init.normal_(weight)
    with tempfile.TemporaryDirectory() as folder:
        export_network(network, made(name), out := Path(folder, "export"))
        model = transformers.AutoModelForCausalLM.from_pretrained(out)
        return network, model, transformers.AutoTokenizer.from_pretrained(out)


def greedy(network, tokenizer, prompt, count):
    return continue_text(network, tokenizer, prompt, context=256, max_new_tokens=count, temperature=0, top_k=None)


class Scripted(Network):
    """Writes the given tokens."""

    def __init__(self, tokens):
        super().__init__()
        self.weight, self.tokens = torch.nn.Parameter(torch.zeros(1)), iter(tokens)

    def new_cache(self):
        return {}

    def forward(self, tokens, cache=None):
        return Output(torch.nn.functional.one_hot(torch.tensor([[next(self.tokens)]]), 500))

    def export(self, folder, tokenizer):
        folder.joinpath("config.json").write_text('{"model_type": "qwen3"}')


@pytest.mark.parametrize("name", MODELS)
def test_the_export_encodes_and_decodes_as_sentencepiece_does(name):
    own, (_, _, theirs), rng = made(name), exported(name), random.Random(0)
    for text in ("".join(rng.choices(PARTS, k=rng.randrange(7))) for _ in range(500)):
        ids = own.encode(text)
        assert theirs(text)["input_ids"] == ids, ascii(text)
        # SentencePiece drops fewer of the marks that a text opens with, where one token holds several.
        assert theirs.decode(ids).lstrip(" " * ("▁" in text)) == own.decode(ids).lstrip(" " * ("▁" in text))


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=12)
@given(ending=st.lists(st.sampled_from(PARTS) | st.characters(codec="utf-8"), max_size=5).map("".join))
def test_predict_continues_a_prompt_as_the_export_does(name, ending):
    (network, model, theirs), prompt = exported(name), f"the{ending}"
    given = theirs(prompt, return_tensors="pt")
    whole = theirs.decode(model.generate(**given, max_new_tokens=4, do_sample=False)[0], skip_special_tokens=True)
    read, text = theirs.decode(given["input_ids"][0]), greedy(network, made(name), prompt, 4)
    assert text.startswith(prompt)
    if whole.startswith(read):  # or a broken byte has spoiled the prompt's own
        assert text[len(prompt) :].lstrip(" ") == whole[len(read) :].lstrip(" ")
        assert text == whole or read != prompt


@pytest.mark.parametrize(
    ("name", "prompt", "pieces", "expected"),
    [
        ("the original's", "return", ["▁the"], "return the"),
        ("the original's", "return ", ["▁the"], "return the"),
        ("the original's", "a  return", ["s", "▁the"], "a  returns the"),
        ("the original's", "a\n ", ["▁the"], "a\n the"),
        ("the original's", "", ["▁the"], "the"),
        ("the original's", "🙂", ["<0xC3>", "▁the"], "🙂\ufffd the"),
        ("trained", "return ", ["▁the"], "return  the"),
        ("trained", "", ["▁the", "<mask>", "</s>", "▁the"], " the"),
        ("suffix", "return", ["the▁"], "return the "),
        ("no end", " ", ["s"], " s"),
        ("word", "return", ["▁the"], "return the"),
    ],
)
def test_the_join_of_a_prompt_and_its_continuation(name, prompt, pieces, expected, caplog):
    tokenizer = made(name)
    assert greedy(Scripted(map(tokenizer.pieces.index, pieces)), tokenizer, prompt, len(pieces)) == expected
    assert ("changes the prompt" in caplog.text) == (tokenizer.decode(tokenizer.encode(prompt)) != prompt)


def test_a_word_model_is_not_exported():
    with pytest.raises(UserError, match="word-level"):
        as_exported(made("word"))


def test_a_tokenizer_json_without_a_config_keeps_its_ids_in_the_export():
    tokenizer = tokenizer_from_files({JSON_FILE: TRAINED["characters"].files[JSON_FILE]})
    export_network(Scripted([]), tokenizer, Path("out"))
    assert transformers.AutoTokenizer.from_pretrained("out")("según él")["input_ids"] == tokenizer.encode("según él")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "FacebookAI/roberta-base"])
def test_an_export_does_not_end_a_prompt_as_an_encoder_s_tokenizer_would(name):
    tokenizer = load_tokenizer(name)
    export_network(Scripted([]), tokenizer, Path("out"))
    theirs = transformers.AutoTokenizer.from_pretrained("out")
    assert theirs("the cat")["input_ids"] == tokenizer.start_ids + tokenizer.encode("the cat")
    assert theirs.eos_token_id == tokenizer.end_id
