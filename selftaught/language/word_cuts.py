"""Where a text can be cut without changing its tokens. A tokenizer that no rule here is known to fit gets no cuts.

There are two arguments. A byte-level tokenizer first splits text by a pattern, so it can be cut wherever that pattern
always splits. BPE without a pattern can be cut between two bytes that no token holds side by side.
"""

import copy
import json
import string
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import sentencepiece
import tokenizers

from selftaught.language.byte_pairs import byte_pairs
from selftaught.language.word_cache import Flat, WordCache, flattened

SPACE = "▁"
"""SentencePiece's spelling of a space."""

# Words keep a leading space, digits stand alone, and a line end takes the next line's indentation.
WORDS = r" ?[\p{L}\p{M}_]{1,64}|\p{N}| ?[^\s\p{L}\p{M}\p{N}_]{1,64}|\s{1,64}(?!\S)|\s{1,64}"
_GPT4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = (WORDS, _GPT4.replace("DIGITS", r"\p{N}{1,3}"), _GPT4.replace("DIGITS", r"\p{N}"))
"""Ours, Llama 3's and Qwen 2's. Like GPT-2's, they split wherever `_pattern_cuts` does."""
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT2_AFTER_DIGITS = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"


def _among(members: Iterable[int]) -> np.ndarray:
    return np.isin(np.arange(256), list(members))


_LETTER, _DIGIT = _among(string.ascii_letters.encode()), _among(string.digits.encode())
_MARK, _BLANK = _among(string.punctuation.encode()), _among(b" \t\r\n")
_CONTINUES = _among(range(0x80, 0xC0))
_ENDS_NO_BLANK = ~_among([0x80, 0x81, 0x9A, 0xA0, 0xC2])
"""As a character's last byte but one, these rule out all of Unicode's white space."""


def _pair_cuts(pairs: np.ndarray, data: np.ndarray) -> np.ndarray:
    """`pairs` is [256, 256]: whether to cut between two bytes."""
    begins = np.zeros(len(data), bool)
    begins[1:] = pairs.take(data[:-1].astype(np.uint16) << 8 | data[1:])
    return begins


def _pattern_cuts(pairs: np.ndarray, data: np.ndarray) -> np.ndarray:
    """Also before a space that leads a word, or that follows a visible character of several bytes."""
    begins = _pair_cuts(pairs, data)
    spaces = np.flatnonzero((data[2:-1] == ord(" ")) & ~begins[2:-1]) + 2
    begins[spaces] = _LETTER[data[spaces + 1]] | _CONTINUES[data[spaces - 1]] & _ENDS_NO_BLANK[data[spaces - 2]]
    return begins


def _apart(tokens: Iterable[str]) -> np.ndarray:
    """[256, 256]: the pairs of bytes that lie between two characters, and inside none of these tokens."""
    data = np.frombuffer(b"\xff".join(token.encode() for token in tokens), np.uint8)
    pairs = np.tile(~_CONTINUES, (256, 1))
    pairs[data[:-1], data[1:]] = False
    return pairs


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    return [step for each in part.get("normalizers") or part.get("pretokenizers") or [] for step in _steps(each)]


def _encode(model: tokenizers.Tokenizer, words: list[str]) -> Flat:
    return flattened([encoding.ids for encoding in model.encode_batch_fast(words, add_special_tokens=False)])


def json_words(model: tokenizers.Tokenizer) -> WordCache | None:
    spec = json.loads(model.to_str())
    if spec["model"]["type"] != "BPE" or spec["model"]["dropout"]:
        return None
    return _by_pattern(model, spec) or _by_vocabulary(model, spec)


def _pattern(pre_tokenizer: dict[str, Any] | None) -> str | None:
    *before, last = _steps(pre_tokenizer) or [{"type": None}]
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return None
    match before, last["use_regex"]:
        case [], True:
            return _GPT2
        case [{"type": "Digits", "individual_digits": True}], True:
            return _GPT2_AFTER_DIGITS
        case [{"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}], False:
            return pattern if pattern in PATTERNS else None
    return None


def _by_pattern(model: tokenizers.Tokenizer, spec: dict[str, Any]) -> WordCache | None:
    pattern = _pattern(spec["pre_tokenizer"])
    if pattern is None or _steps(spec["normalizer"]) not in ([], [{"type": "NFC"}]):
        return None
    pairs = np.outer(_LETTER, _DIGIT | _MARK | _BLANK) | np.outer(_DIGIT, _LETTER | _MARK | _BLANK)
    pairs[_LETTER, ord("_")] = False
    pairs[_MARK, ord(" ")] = True
    # Added tokens that are not special are found before the pattern applies, so they must stay whole.
    cuts = partial(_pattern_cuts, pairs)
    if plain := [token for token in spec["added_tokens"] if not token["special"]]:
        if any(token[flag] for token in plain for flag in ("lstrip", "rstrip", "single_word")):
            return None
        if not all(token["content"].isascii() for token in plain) and spec["normalizer"]:
            return None
        cuts = partial(_pair_cuts, pairs & _apart(token["content"] for token in spec["added_tokens"]))
    return WordCache(cuts, byte_pairs(model, pattern, spec, partial(_encode, model)))


def _by_vocabulary(model: tokenizers.Tokenizer, spec: dict[str, Any]) -> WordCache | None:
    """Our `characters`, and SentencePiece's BPE as transformers converts it."""
    bpe = spec["model"]
    spelled = {f"<0x{byte:02X}>": chr(byte) if byte < 128 else None for byte in range(256)}
    if (
        not (
            bpe["byte_fallback"] and all(name in bpe["vocab"] or same in bpe["vocab"] for name, same in spelled.items())
        )
        or any(bpe[option] for option in ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"))
        or any(half in spelled for merge in bpe["merges"] for half in merge)
        or not all(token["special"] for token in spec["added_tokens"])
    ):
        return None
    bare = tokenizers.Tokenizer(model.model)
    marks = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    normalise: Callable[[str], str]
    match _steps(spec["normalizer"]), _steps(spec["pre_tokenizer"]):
        case [], []:
            return WordCache(partial(_pair_cuts, _apart(map("".join, bpe["merges"]))), partial(_encode, bare))
        case [{"type": "Prepend", "prepend": "▁"}, step], [] if step == marks:
            normalise = partial(_spaced, "again")
        case [], [{"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}]:
            normalise = partial(_spaced, scheme)
        case _:
            return None
    bare.normalizer = tokenizers.normalizers.Replace(" ", SPACE)
    pairs = _apart("".join(merge).replace(SPACE, " ") for merge in bpe["merges"])
    return WordCache(partial(_pair_cuts, pairs), partial(_encode, bare), normalise)


def _spaced(prefix: str, text: str) -> str:
    """The space has a byte of its own, where its mark shares a first byte with dashes and quotes."""
    text = text.replace(SPACE, " ")
    return " " + text if text and (prefix == "again" or (prefix != "never" and text[0] != " ")) else text


def sentencepiece_words(model: sentencepiece.SentencePieceProcessor) -> WordCache | None:
    """A unigram model gets none: it breaks ties by the rounding of a sum over the whole text."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    proto = ModelProto.FromString(model.serialized_model_proto())
    kinds = ModelProto.SentencePiece
    if proto.trainer_spec.model_type != TrainerSpec.BPE or not proto.normalizer_spec.escape_whitespaces:
        return None
    if any(piece.type == kinds.UNUSED for piece in proto.pieces):  # how these are taken apart depends on the whole text
        return None
    pieces = [
        each.piece.replace(SPACE, " ") for each in proto.pieces if each.type in (kinds.NORMAL, kinds.USER_DEFINED)
    ]
    pairs = _apart(pieces)
    if not proto.trainer_spec.byte_fallback:  # neighbouring unknown characters become one token
        known = _among(ord(piece) for piece in pieces if len(piece) == 1 and piece.isascii())
        pairs &= known[:, None] | known
    bare = without_normalising(proto)
    return WordCache(partial(_pair_cuts, pairs), partial(_encode_pieces, bare), partial(_normalised, model))


def without_normalising(proto: Any) -> sentencepiece.SentencePieceProcessor:
    """The model of a `ModelProto`, for text that is normalised already."""
    bare = copy.deepcopy(proto)
    bare.normalizer_spec.precompiled_charsmap = b""
    bare.normalizer_spec.add_dummy_prefix = bare.normalizer_spec.remove_extra_whitespaces = False
    return sentencepiece.SentencePieceProcessor(model_proto=bare.SerializeToString())


def _encode_pieces(model: sentencepiece.SentencePieceProcessor, words: list[str]) -> Flat:
    return flattened(model.encode(words, num_threads=1))


def _normalised(model: sentencepiece.SentencePieceProcessor, text: str) -> str:
    return model.normalize(text).replace(SPACE, " ")
