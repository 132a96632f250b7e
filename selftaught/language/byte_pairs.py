"""Byte-level BPE through tiktoken, which is several times as fast as the tokenizers library on words that are new.

tiktoken joins any neighbours that spell a token, where tokenizers joins those that a merge lists. The two agree once
tiktoken is given just the tokens that the merges can make.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import tokenizers

from selftaught.language.word_cache import Encode, Flat

_APART = "\U0010ffff"
_LONGEST_WORD = 2**18  # tiktoken's pattern matcher gives up on a run of a million spaces
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {byte: byte for byte in _VISIBLE} | dict(enumerate(sorted({*range(256)} - {*_VISIBLE}), 256))
"""The byte that each character of a byte-level vocabulary stands for."""


class BytePairs:
    """Encodes words as `own` does, and leaves to `own` each word on which tiktoken might differ.

    Args:
        tokens: Each token's id, in the order of merging.
        pattern: Splits a word as the tokenizer's pre-tokenizer does.
        spec: The content of `tokenizer.json`.
    """

    def __init__(self, tokens: dict[str, int], pattern: str, spec: dict[str, Any], own: Encode) -> None:
        import tiktoken

        ranks = {token.translate(_BYTES).encode("latin-1"): rank for rank, token in enumerate(tokens)}
        self._encoding = tiktoken.Encoding(
            "", pat_str=pattern, mergeable_ranks=ranks, special_tokens={_APART: len(ranks)}
        )
        self._ids = np.array([*tokens.values(), 0], np.uint32)
        self._own = own
        self._composes = spec["normalizer"] is not None
        lacking = {byte for byte in range(256) if bytes([byte]) not in ranks}
        trusted = _ranges(code for code in _settled() if lacking.isdisjoint(chr(code).encode()))
        added = [re.escape(token["content"]) for token in spec["added_tokens"] if not token["special"]]
        self._doubtful = re.compile("|".join([f"[^{trusted}]", *added]))

    def __call__(self, words: list[str]) -> Flat:
        doubtful = np.fromiter(map(self._is_doubtful, words), bool, len(words))
        text = _APART.join([*itertools.compress(words, (~doubtful).tolist()), ""])
        ranks = self._encoding.encode_to_numpy(text, allowed_special="all")
        apart = ranks == len(self._ids) - 1
        counts = np.empty(len(words), np.int64)
        counts[~doubtful] = np.diff(np.flatnonzero(apart), prepend=-1) - 1
        others, counts[doubtful] = self._own(list(itertools.compress(words, doubtful.tolist())))
        theirs, ids = doubtful.repeat(counts), np.empty(counts.sum(), np.uint32)
        ids[theirs], ids[~theirs] = others, self._ids[ranks[~apart]]
        return ids, counts

    def _is_doubtful(self, word: str) -> bool:
        if len(word) > _LONGEST_WORD or self._doubtful.search(word):
            return True
        return self._composes and not unicodedata.is_normalized("NFC", word)


def byte_pairs(model: tokenizers.Tokenizer, pattern: str, spec: dict[str, Any], own: Encode) -> Encode:
    """The faster encoder, or `own` for a vocabulary that tiktoken would use otherwise."""
    bpe = spec["model"]
    vocabulary: dict[str, int] = bpe["vocab"]
    made = [token for token, _ in itertools.groupby(map("".join, bpe["merges"]))]
    if len(made) > len({*made}) or bpe["continuing_subword_prefix"] or bpe["end_of_word_suffix"]:
        return own  # tiktoken has one rank for each token
    if bpe["ignore_merges"]:  # tiktoken's own way, provided that every division of a token is a merge
        splits = ((token[:cut], token[cut:]) for token in vocabulary for cut in range(1, len(token)))
        if {(a, b) for a, b in splits if a in vocabulary and b in vocabulary} != set(map(tuple, bpe["merges"])):
            return own
        made += vocabulary
    else:
        tokenize = model.model.tokenize
        made = [token for token in made if [part.id for part in tokenize(token)] == [vocabulary[token]]]
    alphabet = {*map(chr, _BYTES)}
    usable = (token for token in [*made, *sorted(alphabet & vocabulary.keys())] if token and alphabet.issuperset(token))
    return BytePairs({token: vocabulary[token] for token in usable}, pattern, spec, own)


@cache
def _settled() -> list[int]:
    """The characters whose category is as it was in Unicode 3.2, on which any two libraries' tables agree."""
    then, now = unicodedata.ucd_3_2_0.category, unicodedata.category
    return [code for code in range(2**16) if then(chr(code)) == now(chr(code)) not in ("Cn", "Cs")]


def _ranges(codes: Iterable[int]) -> str:
    runs = ([code for _, code in run] for _, run in itertools.groupby(enumerate(codes), lambda pair: pair[1] - pair[0]))
    return "".join(f"\\u{run[0]:04x}-\\u{run[-1]:04x}" for run in runs)
