"""Fast tokenising: cut text into words that encode alone as they do in place, and encode each distinct word once.

`word_cuts` knows where each kind of tokenizer can be cut. The work for each
byte and each word is done by NumPy and Arrow, which release the interpreter lock; Python sees only distinct words.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Flat = tuple[np.ndarray, np.ndarray]
"""The tokens of several texts end to end, and how many each has."""
Encode = Callable[[list[str]], Flat]
Cuts = Callable[[np.ndarray], np.ndarray]
"""From UTF-8 bytes, whether a word begins at each. It may look at two bytes before a place, and at one after."""

CACHE_BYTES = 2**25
_ENTRY_BYTES = 120  # two bytes objects and their slot in a dict
_LONGEST_KEPT = 128  # longer words seldom come again
_WORDS_AT_ONCE = 4096  # the tokenizers library takes a kilobyte for each
_ID = np.dtype(np.uint32)
_BETWEEN = b"\xff"  # no UTF-8 holds it, so no rule takes another text's edge for context


def flattened(encoded: Sequence[Sequence[int]]) -> Flat:
    return np.fromiter(itertools.chain.from_iterable(encoded), _ID), np.fromiter(map(len, encoded), np.int64)


class WordCache:
    """Threads may share one: a race costs no more than encoding a word twice.

    Args:
        cuts: Where words begin.
        encode: Gives each word's ids.
        normalise: What happens to a whole text before it is cut.
    """

    def __init__(self, cuts: Cuts, encode: Encode, normalise: Callable[[str], str] = str) -> None:
        self._cuts, self._encode, self._normalise = cuts, encode, normalise
        self._known: dict[bytes, bytes] = {}
        self._size = 0

    def encode_flat(self, texts: Sequence[str]) -> Flat:
        encoded = [self._normalise(text).encode() for text in texts]
        joined = _BETWEEN.join([b"", *encoded, b""])
        edges = np.cumsum([0, *(len(each) + 1 for each in encoded)])
        begins = np.append(self._cuts(np.frombuffer(joined, np.uint8)), True)
        begins[edges] = begins[edges + 1] = True
        starts = np.flatnonzero(begins)
        words = _strings(joined, starts).dictionary_encode()
        found = self._look_up(words.dictionary.to_pylist())
        ids = _strings(b"".join(found), np.append(0, np.fromiter(map(len, found), np.int64).cumsum()))
        _, offsets, tokens = ids.take(words.indices).buffers()
        ends = np.frombuffer(offsets, np.int64)[starts.searchsorted(edges)] // _ID.itemsize
        return np.frombuffer(tokens, _ID, ends[-1]), np.diff(ends)

    def _look_up(self, words: list[bytes]) -> list[bytes]:
        if self._size > CACHE_BYTES:  # the common words are soon back
            self._known, self._size = {}, 0
        known = self._known
        known[_BETWEEN] = b""
        found: list = list(map(known.get, words))
        missing = [place for place, ids in enumerate(found) if ids is None]
        for first in range(0, len(missing), _WORDS_AT_ONCE):
            places = missing[first : first + _WORDS_AT_ONCE]
            ids, counts = self._encode([words[place].decode() for place in places])
            data, start, size = ids.tobytes(), 0, 0
            for place, end in zip(places, (counts.cumsum() * _ID.itemsize).tolist(), strict=True):
                found[place] = data[start:end]
                if len(word := words[place]) <= _LONGEST_KEPT:
                    known[word] = found[place]
                    size += _ENTRY_BYTES + len(word) + end - start
                start = end
            self._size += size
        return found


def _strings(data: bytes, offsets: np.ndarray) -> Any:
    """An Arrow array over these bytes. `pyarrow.array` would copy them, and import pandas."""
    import pyarrow as pa

    buffers = [None, pa.py_buffer(offsets.astype(np.int64, copy=False)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
