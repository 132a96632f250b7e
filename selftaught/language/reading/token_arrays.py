"""Text that is tokenised already: `.npy` arrays, and the bare `.bin` files of nanoGPT, llm.c and Megatron."""

import io
import pickle
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tokenizers

from selftaught.errors import UserError, explained
from selftaught.files.text import Notice
from selftaught.language.store.entries import mapped
from selftaught.language.tokenizer import JsonTokenizer, Tokenizer

_CHARACTERS_FILE = "meta.pkl"
_HEAD_BYTES = 2**20
_VOCABULARY_BYTES = 2**26
_FEWEST_IDS = 8
_NPY = b"\x93NUMPY"
_OTHER_FILES = re.compile(
    rb"PK\x03\x04|GGUF|MMIDIDX|\x7fELF|\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]1AY|\x80\x02\x8a\x0a"
)
"""Zip archives, weights, Megatron's index, programs and compressed files."""
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_MARKS, _LLMC_HEADER_BYTES = range(20240101, 20251232), 1024  # each of its formats is marked with a date
_MEGATRON_INDEX = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class NotTokensError(Exception):
    """The file is something else. The message says what, and after a semicolon any remedy."""


class TokenArray(NamedTuple):
    path: Path
    dtype: str
    offset: int
    length: int
    guessed: bool = False
    """Whether the file does not state its type."""
    lowest: int = 0
    highest: int = 0

    def map(self) -> np.ndarray:
        with explained(f"Cannot read {self.path}", OSError, ValueError):
            return mapped(self.path, self.dtype, self.length, self.offset)


def inspected(path: Path, notice: Notice) -> TokenArray:
    """Where the file has its ids, and of what type."""
    with explained(f"Cannot read {path}"), path.open("rb") as file:
        head, size = file.read(_HEAD_BYTES), path.stat().st_size
    if _OTHER_FILES.match(head):
        raise NotTokensError("a binary file; a token array is a plain .npy or .bin file, not compressed")
    if head.startswith(_NPY) or path.suffix.lower() == ".npy":
        array = _from_npy(path, notice)
    elif int.from_bytes(head[:4], "little") in _LLMC_MARKS and not any(head[64:_LLMC_HEADER_BYTES]):
        array = _from_llmc(path, head, size)
    else:
        stated = _megatron_type(path.with_suffix(".idx"))
        dtype = np.dtype(stated or _guessed_type(head))
        if size % dtype.itemsize:
            raise NotTokensError(f"no whole number of {dtype.name} ids; it may be cut short")
        array = TokenArray(path, dtype.str, 0, size // dtype.itemsize, stated is None)
    if not array.length:
        raise NotTokensError("an empty array")
    return array


def _from_npy(path: Path, notice: Notice) -> TokenArray:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # a damaged header can fail in any part of Python's parser
        raise NotTokensError(f"not an array of numbers, or damaged; NumPy says: {error}") from error
    if array.dtype.kind not in "iu":
        raise NotTokensError(f"an array of {array.dtype.name}; token ids are integers")
    if array.ndim not in (1, 2):
        raise NotTokensError(f"an array of {array.ndim} dimensions; token ids come in one sequence, or in rows")
    if not array.flags.c_contiguous:
        raise NotTokensError("an array stored by columns; save np.ascontiguousarray of it")
    if array.ndim == 2 and array.size and array.shape[1] > 8:
        ends = array[:: 1 + len(array) // 1000, -4:]
        if (ends == ends[:, -1:]).all(1).mean() > 0.25:
            notice(f"{path}: its rows end in a repeated id, and if that is padding, it is trained on")
    return TokenArray(path, array.dtype.str, array.offset, array.size)


def _from_llmc(path: Path, head: bytes, size: int) -> TokenArray:
    dtype, length = _LLMC_TYPES.get(int.from_bytes(head[:4], "little")), int.from_bytes(head[8:12], "little")
    if dtype is None:
        raise NotTokensError("a file of llm.c's that is not training data")
    if size != _LLMC_HEADER_BYTES + length * np.dtype(dtype).itemsize:
        raise NotTokensError("not of the size that its llm.c header gives; it may be cut short")
    return TokenArray(path, dtype, _LLMC_HEADER_BYTES, length)


def _megatron_type(index: Path) -> str | None:
    if not index.is_file():
        return None
    with explained(f"Cannot read {index}"), index.open("rb") as file:
        mark, _, code = file.read(len(_MEGATRON_INDEX)), file.read(8), int.from_bytes(file.read(1))
    if mark == _MEGATRON_INDEX and code not in _MEGATRON_TYPES:
        raise NotTokensError("not integers, by Megatron's index beside it")
    return _MEGATRON_TYPES[code] if mark == _MEGATRON_INDEX else None


def _guessed_type(head: bytes) -> str:
    """No vocabulary fills 32 bits, so wide ids show in the nearly empty upper half of each."""
    if len(head) >= 64 and not re.search("[\0-\x08\ufffd]", head.decode(errors="replace")[:-1]):
        raise NotTokensError("text or single bytes; give text another suffix, and save ids as .npy")
    halves = np.frombuffer(head, "<u2", len(head) // 4 * 2).reshape(-1, 2)
    low, high = halves.max(0, initial=0)
    if not len(halves) or high > (15 if low > 255 else 0):
        return "<u2"
    return "<u4" if len(halves) % 2 or halves[1::2].any() else "<i8"


def resembles_ids(path: Path) -> bool:
    """Other data is constant, or reaches the top of 16 bits, which only a vocabulary of just that size does."""
    try:
        array = inspected(path, lambda note: None)
    except NotTokensError:
        return True  # its survey says what is wrong
    ids = array.map()[:_HEAD_BYTES]
    return not array.guessed or (len(np.unique(ids)) >= _FEWEST_IDS and (array.dtype != "<u2" or ids.max() < 0xFF00))


def misfits(arrays: Sequence[TokenArray], tokenizer: Tokenizer) -> list[str]:
    """Refuse ids that the tokenizer lacks, and give notes on what makes it doubtful."""
    size, notes = tokenizer.vocab_size, []
    for path in {array.path.with_name(_CHARACTERS_FILE) for array in arrays}:
        if _lists_other_tokens(path, tokenizer):
            raise UserError(
                f"The arrays beside {path} are of its characters, which are not this run's tokens. "
                "Make that file --data.tokenizer, with a model that has no tokenizer of its own."
            )
    for array in arrays:
        if array.lowest < 0 or array.highest >= size:
            guess = f" Its type was guessed as {np.dtype(array.dtype).name}; a .npy file states its own."
            raise UserError(
                f"{array.path} holds the id {array.lowest if array.lowest < 0 else array.highest:,}, and the "
                f"tokenizer's run from 0 to {size - 1:,}. Set --data.tokenizer to the one that made the array."
                + guess
                * array.guessed
            )
        if array.guessed and array.dtype != "<u2":
            notes.append(f"{array.path}: read as {np.dtype(array.dtype).name}; if that is wrong, save it as .npy")
        elif size > (held := 2 ** (8 * np.dtype(array.dtype).itemsize)):
            notes.append(
                f"{array.path}: its type holds {held:,} ids, and the tokenizer has {size:,}; is it the right one?"
            )
    if arrays and 10 * (highest := max(array.highest for array in arrays)) < size:
        notes.append(
            f"The token arrays hold no id above {highest:,}, and the tokenizer has {size:,}; is it the right one?"
        )
    return notes


def _lists_other_tokens(path: Path, tokenizer: Tokenizer) -> bool:
    with suppress(UserError):
        return path.is_file() and character_tokenizer(path).pieces != tokenizer.pieces
    return False


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would load {module}.{name}, and only plain data is read")


def tokenizer_beside(array: Path, asked: str | None) -> Tokenizer:
    """Where the user has named none, or one that would be trained."""
    if asked in (None, "characters") and (path := array.with_name(_CHARACTERS_FILE)).is_file():
        return character_tokenizer(path)
    raise UserError(
        f"{array} holds token ids, so no tokenizer can be trained on it. Set --data.tokenizer to the one that made it, "
        "such as gpt2. If it is not meant as training data, move it out of the corpus."
    )


def character_tokenizer(path: Path) -> Tokenizer:
    """From the file in which nanoGPT lists a corpus's characters."""
    remedy = "Set --data.tokenizer to the tokenizer that made the arrays."
    with explained(f"Cannot read {path} as nanoGPT's characters", Exception, remedy=remedy), path.open("rb") as file:
        meta: Any = _PlainUnpickler(io.BytesIO(file.read(_VOCABULARY_BYTES))).load()
        if not isinstance(meta, dict) or not meta.get("itos"):
            raise ValueError("it has no `itos`")
        ids = {meta["itos"][index]: index for index in range(len(meta["itos"]))}
        if len(ids) < len(meta["itos"]) or not all(isinstance(each, str) and len(each) == 1 for each in ids):
            raise ValueError("its `itos` is not of distinct characters")
        model = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges=[]))
    model.decoder = tokenizers.decoders.Fuse()
    return JsonTokenizer.around(model, None)
