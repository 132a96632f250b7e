"""One interface over SentencePiece models and `tokenizer.json` files. A tokenizer is its files, and travels as them."""

import hashlib
import json
import os
import re
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import tokenizers

from selftaught.errors import UserError
from selftaught.files.hub import from_pretrained
from selftaught.files.storage import write_atomically
from selftaught.language.word_cache import WordCache, flattened
from selftaught.language.word_cuts import json_words, sentencepiece_words

JSON_FILE, CONFIG_FILE, SENTENCEPIECE_FILE = "tokenizer.json", "tokenizer_config.json", "tokenizer.model"
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
_MAX_VOCAB_SIZE = 10_000_000
_BLANKS = {"\n": "newlines", " ": "spaces", "\t": "tabs"}
_EXTRA_SPACE = re.compile(r"(?<!\S) ")
_SET_UP_CHARACTERS = 24  # for each token of the vocabulary, a cache of words takes as long to set up as these to encode


class Tokenizer(ABC):
    files: dict[str, bytes]
    pieces: list[str]
    """Each id's spelling in the vocabulary."""
    special_ids: set[int]
    end_id: int | None
    """Follows each document, and ends generation."""
    start_ids: list[int]
    """Precede each document, for models that expect that."""
    _encoded = 0

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Text that looks like a special token stays text. Releases the interpreter lock."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def token_text(self, index: int) -> str:
        """What one token adds to a text, its leading space included."""

    def encode_flat(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of `encode_batch` end to end, and how many each text has."""
        self._encoded += sum(map(len, texts))
        if self._encoded >= _SET_UP_CHARACTERS * self.vocab_size and self.word_cache:
            return self.word_cache.encode_flat(texts)
        return flattened(self.encode_batch(texts))

    @cached_property
    def word_cache(self) -> WordCache | None:
        """A faster way to the same tokens, where one is known."""
        return None

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @cached_property
    def fingerprint(self) -> str:
        model = self.files.get(JSON_FILE) or self.files[SENTENCEPIECE_FILE]
        return hashlib.blake2b(model + repr(self.end_id).encode(), digest_size=16).hexdigest()

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """The UTF-8 bytes of text that each token stands for; none for a special token."""
        lengths = np.array([self._byte_length(piece) for piece in self.pieces])
        lengths[list(self.special_ids)] = 0
        return lengths

    def _byte_length(self, piece: str) -> int:
        return 1 if _BYTE_PIECE.fullmatch(piece) else len(piece.replace("▁", " ").encode())

    def save(self, folder: Path) -> None:
        for name in {JSON_FILE, SENTENCEPIECE_FILE} - self.files.keys():
            (folder / name).unlink(missing_ok=True)
        # The file by which `load_tokenizer` knows the folder comes last.
        for name in sorted(self.files, key=lambda name: name in (JSON_FILE, SENTENCEPIECE_FILE)):
            write_atomically(folder / Path(name).name, self.files[name])


class JsonTokenizer(Tokenizer):
    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files
        self._model = model = tokenizers.Tokenizer.from_str(files[JSON_FILE].decode("utf-8-sig"))
        model.no_truncation()
        model.no_padding()
        model.encode_special_tokens = True
        vocabulary = model.get_vocab()
        self.pieces = [""] * (max(vocabulary.values()) + 1)
        for piece, index in vocabulary.items():
            self.pieces[index] = piece
        added = model.get_added_tokens_decoder()
        self.special_ids = {index for index, token in added.items() if token.special}
        end = json.loads(files.get(CONFIG_FILE, b"{}")).get("eos_token")
        self.end_id = vocabulary.get(end["content"] if isinstance(end, dict) else end)
        self.start_ids = [index for index in model.encode("a").ids[:1] if index in self.special_ids]
        self._byte_level = "ByteLevel" in repr(model.decoder)

    @classmethod
    def around(cls, model: tokenizers.Tokenizer, end: str | None) -> "JsonTokenizer":
        """Wrap a model made here, with the settings under which `transformers` treats text as we do."""
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": end,
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
        }
        return cls({JSON_FILE: model.to_str().encode(), CONFIG_FILE: json.dumps(config, indent=2).encode()})

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._model.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def word_cache(self) -> WordCache | None:
        return json_words(self._model)

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(ids)

    def token_text(self, index: int) -> str:
        return " " * self.pieces[index].startswith("▁") + self.decode([index])

    def _byte_length(self, piece: str) -> int:
        return len(piece) if self._byte_level else super()._byte_length(piece)


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files
        self._model = model = sentencepiece.SentencePieceProcessor()
        model.LoadFromSerializedProto(files[SENTENCEPIECE_FILE])
        ids = range(model.get_piece_size())
        self.pieces = [model.id_to_piece(index) for index in ids]
        self.special_ids = {index for index in ids if model.is_control(index)}
        self.end_id = model.eos_id() if model.eos_id() >= 0 else None
        self.start_ids = []

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return self._model.encode(list(texts), num_threads=1)

    @cached_property
    def word_cache(self) -> WordCache | None:
        return sentencepiece_words(self._model)

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode([index for index in ids if index < self.vocab_size])

    def token_text(self, index: int) -> str:
        piece = self.pieces[index]
        return self.decode([index]) if _BYTE_PIECE.fullmatch(piece) else piece.replace("▁", " ")


def tokenizer_from_files(files: dict[str, bytes], origin: object = "The tokenizer") -> Tokenizer:
    try:
        return JsonTokenizer(files) if JSON_FILE in files else SentencePieceTokenizer(files)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise UserError(f"{origin} is not a SentencePiece model or a tokenizer.json file ({error}).") from error


def saved_tokenizer(folder: Path) -> Tokenizer | None:
    """What `Tokenizer.save` left in `folder`, if anything."""
    if not any((folder / name).is_file() for name in (JSON_FILE, SENTENCEPIECE_FILE)):
        return None
    return tokenizer_from_files(_read_files(folder), folder)


def load_tokenizer(name: str) -> Tokenizer:
    """From a `.model` or `tokenizer.json` file, a run directory or its `tokenizer/`, or a Hugging Face model."""
    path = Path(name).expanduser()
    if os.path.isfile(path):
        if path.suffix != ".json":
            return tokenizer_from_files({SENTENCEPIECE_FILE: path.read_bytes()}, path)
        config = path.with_name(CONFIG_FILE)
        beside = {CONFIG_FILE: config.read_bytes()} if config.is_file() else {}
        return tokenizer_from_files({JSON_FILE: path.read_bytes(), **beside}, path)
    if path.suffix in (".model", ".json"):
        raise UserError(f"The tokenizer {path} does not exist.")
    kept = saved_tokenizer(path if path.name == "tokenizer" else path / "tokenizer")
    return kept or hugging_face_tokenizer(name)


def hugging_face_tokenizer(name: str, **options: Any) -> Tokenizer:
    loaded = from_pretrained("AutoTokenizer", name, **options)
    if len(loaded) <= len(loaded.all_special_ids):  # transformers makes an empty one where it finds no files
        raise UserError(f"{name} holds no tokenizer.")
    with tempfile.TemporaryDirectory() as folder:
        loaded.save_pretrained(folder)
        return tokenizer_from_files(_read_files(Path(folder)), f"The tokenizer of {name}")


def _read_files(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir()) if path.is_file() and path.name[0] != "."}


def losses(tokenizer: Tokenizer, texts: Sequence[str]) -> list[str]:
    """Notes on what the tokenizer drops or changes of these texts, since a model can never write that."""
    held: Counter[str] = Counter()
    lost: Counter[str] = Counter()
    for text, ids in zip(texts, tokenizer.encode_batch(texts), strict=True):
        held.update(counts := Counter(text))
        if (back := tokenizer.decode(ids)) != text:
            missing = counts - Counter(back)
            # A space written for a line end does not make up for one of an indentation.
            missing[" "] = max(missing[" "], len(_EXTRA_SPACE.findall(text)) - len(_EXTRA_SPACE.findall(back)))
            lost += missing
    parts = [f"{lost[each]:,} of {held[each]:,} {name}" for each, name in _BLANKS.items() if lost[each]]
    if others := [each for each, _ in lost.most_common() if each not in _BLANKS]:
        count, examples = sum(lost[each] for each in others), ", ".join(map(repr, others[:5]))
        parts.append(f"{count:,} other character{'s' * (count > 1)} ({examples}{', ...' * (len(others) > 5)})")
    if not parts:
        return []
    return [
        f"The tokenizer drops or changes {', '.join(parts)} in a sample of {held.total():,} characters, so the model "
        "cannot learn them. The tokenizers bpe, characters and sentencepiece are trained to keep all text."
    ]


def require_trainable(vocab_size: int) -> None:
    if vocab_size > _MAX_VOCAB_SIZE:  # a trainer reserves room for it, and aborts the process if there is none
        raise UserError(f"vocab_size is {vocab_size:,}; the limit is {_MAX_VOCAB_SIZE:,}.")


def require_same_tokenizer(chosen: Tokenizer, expected: Tokenizer, owner: str) -> None:
    if chosen.pieces != expected.pieces:
        raise UserError(
            f"The tokenizer ({chosen.vocab_size:,} tokens) is not the one that {owner} was trained with "
            f"({expected.vocab_size:,} tokens). Set tokenizer to null, or to the run that holds the right one."
        )
