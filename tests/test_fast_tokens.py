"""`encode_flat` takes short cuts, and must still give exactly the tokenizer's own ids."""

import io
import itertools
import json
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, trainers

from selftaught.language import word_cache
from selftaught.language.byte_pairs import BytePairs
from selftaught.language.tokenizer import SENTENCEPIECE_FILE, JsonTokenizer, load_tokenizer, tokenizer_from_files
from selftaught.language.tokenizer_training import TRAINERS
from selftaught.language.word_cuts import PATTERNS

pytestmark = pytest.mark.quick
PARTS = [
    *"   \n\n\t\r\0\x04\x0b\x1c\x85\xa0\u1680\u180e\u2003\u2028\u205f\u3000\ufeff\u200d",
    *"absSt_'19.,(=-<>;",
    *"éяр中。²٣\u2019▁🙂\u0301\u0338\u017f\u212a\u037e\ufdd0\ufdd1\U00011de0\U0010ffff",
    *("the", " the", "'ll", "'S", "1234", "\r\n", "    ", "▁▁▁▁", "==", "a b"),
    *("</s>", "<0x41>", "<|endoftext|>", "<t1>"),
]
LONG = [" " * 63, "a" * 63, "=" * 63]
AWKWARD = st.lists(st.sampled_from(PARTS + LONG) | st.characters(codec="utf-8"), max_size=30).map("".join)


def jumbles(count, seed=0, parts=PARTS):
    rng = random.Random(seed)
    return ["".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(count)]


@cache
def boundless():
    """Merges learned without a pattern, so that a token changes wherever a cut or a pattern is wrong."""
    model = tokenizers.Tokenizer(models.BPE())
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    model.train_from_iterator(
        jumbles(8000), trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, show_progress=False)
    )
    spec = json.loads(model.to_str())["model"]
    return spec["vocab"], [tuple(merge) for merge in spec["merges"]]


def byte_level(pattern=None, digits=False, normalizer=None, added=(), order=list, prefix=False, **options):
    vocabulary, merges = boundless()
    model = tokenizers.Tokenizer(models.BPE(vocabulary, order(merges), **options))
    steps = [pre_tokenizers.Digits(individual_digits=True)] * digits
    steps += [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    steps += [pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=not pattern)]
    model.pre_tokenizer, model.normalizer = pre_tokenizers.Sequence(steps), normalizer
    model.add_special_tokens(["<|endoftext|>"])
    model.add_tokens(list(added))
    return JsonTokenizer.around(model, "<|endoftext|>")


def shuffled(merges):
    """Many tokens can then not be made."""
    return random.Random(0).sample(merges, len(merges))


def every_division(merges):
    vocabulary, _ = boundless()
    halves = ((token[:cut], token[cut:]) for token in map("".join, merges) for cut in range(1, len(token)))
    return list(dict.fromkeys(pair for pair in halves if pair[0] in vocabulary and pair[1] in vocabulary))


def pieces(**options):
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 700, "normalization_rule_name": "identity"} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(jumbles(1500, parts=PARTS[::2])), model_writer=model, minloglevel=2, **options
    )
    return tokenizer_from_files({SENTENCEPIECE_FILE: model.getvalue()})


def converted(normalizer=None, pre_tokenizer=None):
    """SentencePiece's BPE in the two forms that Llama 2's `tokenizer.json` has had."""
    vocabulary = {piece: index for index, piece in enumerate(pieces(byte_fallback=True).pieces)}
    halves = ((piece[:cut], piece[cut:]) for piece in vocabulary for cut in range(1, len(piece)))
    merges = [pair for pair in halves if pair[0] in vocabulary and pair[1] in vocabulary]
    model = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    model.normalizer, model.pre_tokenizer = normalizer, pre_tokenizer
    return JsonTokenizer.around(model, None)


FAST = {
    **{name: lambda train=train: train(jumbles(1500), 700) for name, train in TRAINERS.items()},
    "our pattern": lambda: byte_level(PATTERNS[0]),
    "gpt2": byte_level,
    "smollm": lambda: byte_level(digits=True),
    "llama3": lambda: byte_level(PATTERNS[1], order=every_division, ignore_merges=True),
    "qwen": lambda: byte_level(PATTERNS[2], normalizer=normalizers.NFC(), added=["<t1>", "a b", "  ", "the;"]),
    "unreachable": lambda: byte_level(order=shuffled),
    "whole words": lambda: byte_level(order=shuffled, ignore_merges=True),
    "scattered merges": lambda: byte_level(order=lambda merges: shuffled(every_division(merges))),
    "llama2": lambda: converted(normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])),
    "metaspace": lambda: converted(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "unknowns": lambda: pieces(normalization_rule_name="nmt_nfkc", user_defined_symbols=["\n", "a b", "==", "    "]),
    "phrases": lambda: pieces(byte_fallback=True, split_by_whitespace=False, split_by_unicode_script=False),
    "suffix": lambda: pieces(treat_whitespace_as_suffix=True, remove_extra_whitespaces=False),
}
SLOW = {
    "unigram": lambda: pieces(model_type="unigram", vocab_size=200),
    "prefix": lambda: byte_level(prefix=True),
    "other pattern": lambda: byte_level(r"\S+\s*"),
    "stripping": lambda: byte_level(added=[AddedToken("<t1>", rstrip=True)]),
    "lower case": lambda: byte_level(normalizer=normalizers.Lowercase()),
}


@cache
def made(name):
    tokenizer = (FAST | SLOW)[name]() if "/" not in name else load_tokenizer(name)
    tokenizer._encoded = sys.maxsize  # as after a long text
    return tokenizer


def assert_exact(tokenizer, texts):
    tokens, counts = tokenizer.encode_flat(texts)
    rest = iter(tokens.tolist())
    assert [list(itertools.islice(rest, count)) for count in counts] == tokenizer.encode_batch(texts)
    assert len(tokens) == counts.sum()


@pytest.mark.parametrize("name", FAST | SLOW)
def test_each_kind_of_tokenizer_gives_its_own_ids(name):
    tokenizer = made(name)
    assert (tokenizer.word_cache is not None) == (name in FAST)
    for texts in ([], [""], ["", "a", ""], jumbles(1500, 1, PARTS + LONG)):
        assert_exact(tokenizer, texts)


@settings(max_examples=30)
@given(st.lists(AWKWARD, max_size=5))
def test_any_text_gives_the_tokenizer_s_own_ids(texts):
    for name in FAST:
        assert_exact(made(name), texts)


@pytest.mark.parametrize(("name", "used"), [("bpe", True), ("llama3", True), ("qwen", True), ("whole words", False)])
def test_tiktoken_encodes_new_words_where_it_agrees(name, used):
    assert isinstance(made(name).word_cache._encode, BytePairs) == used


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_tokenizers_give_their_own_ids(name):
    assert isinstance(made(name).word_cache._encode, BytePairs)
    assert_exact(made(name), jumbles(2000, 2, PARTS + LONG))


@pytest.mark.slow
def test_every_character_of_the_basic_plane_is_split_as_the_tokenizer_splits_it():
    characters = [chr(code) for code in range(2**16) if not 0xD800 <= code < 0xE000]
    assert_exact(made("smollm"), ["".join(f"a{each}  {each}." for each in characters[at::64]) for at in range(64)])


@pytest.mark.slow
def test_runs_that_are_too_long_for_a_pattern_matcher():
    assert_exact(made("gpt2"), [" " * 2**18, "\n" * 1_100_000 + "a"])


def test_threads_share_a_cache_that_stays_within_its_bound(monkeypatch):
    monkeypatch.setattr(word_cache, "CACHE_BYTES", 20_000)
    tokenizer = made("bpe")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: assert_exact(tokenizer, jumbles(50, seed)), range(60)))
    assert len(tokenizer.word_cache._known) < 1000


def test_a_short_text_sets_up_no_cache_and_a_long_one_does():
    tokenizer = TRAINERS["bpe"](jumbles(100), 300)
    assert_exact(tokenizer, jumbles(10))
    assert "word_cache" not in vars(tokenizer)
    assert_exact(tokenizer, jumbles(1000))
    assert tokenizer.word_cache._known


@pytest.mark.parametrize("name", TRAINERS)
def test_a_tokenizer_that_has_been_used_can_go_to_another_process(name):
    texts = jumbles(50)
    tokens, _ = made(name).encode_flat(texts)
    assert pickle.loads(pickle.dumps(made(name))).encode_flat([*texts, "x<|endoftext|>"])[0].tolist() == [
        *tokens,
        *made(name).encode("x<|endoftext|>"),
    ]
