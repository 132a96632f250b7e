"""What the name of a file or a folder says: its format, its split, whether it is a shard, and what is left."""

import re
from collections import Counter
from collections.abc import Collection
from functools import lru_cache
from os.path import splitext
from typing import NamedTuple

from selftaught.files.compressed import plain_name
from selftaught.machine.console import printable

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
"""The last two, and those of `datasets.data_files.SPLIT_KEYWORDS`, whose import would add a second to the start."""

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
}
_SOURCE = re.compile(
    r"\.(py[iwx]?|ipynb|[ch](c|h|pp|xx)?|cuh?|[cm]?[jt]sx?|go|rs|java|kt|scala|swift|rb|php|lua|jl|r|hs|zig|dart|"
    r"(ba|z)?sh|bat|ps1|sbatch|slurm|sql|s?css|vue|ya?ml|toml|ini|cfg|cmake|gradle)"
)
_WORD_START = r"(?:(?<![^-._ =\d])|(?-i:(?<=[a-z])(?=[A-Z])))"
_SPLIT = re.compile(rf"{_WORD_START}({'|'.join(SPLIT_WORDS)})(?:set|data)?(?![^-._ \d])", re.IGNORECASE)
_CODEC = re.compile(r"\.(snappy|gz|gzip|zstd|lz4)$")
_COUNTED = re.compile(r"\d+[-_]of[-_]\d+(-[0-9a-f]{16})?")
_SHARD = re.compile(
    r"(?<![a-z])(part|shard|chunk|split|batch|file|data)[-._ ]?(r-|m-)?\d+(-[0-9a-f-]{36}[-.]c\d+)?(?![a-z\d])", re.I
)
_NUMBER = re.compile(r"(?<![^\W_]\d)(?<!\d)\d+([-._]\d+)*$")
_NUMBERED_TOPIC = re.compile(r"(topic|tema|domain|cluster|class|level|nivel|grade|stage|task|source)[-._ ]?\d+$", re.I)
_YEAR = re.compile(r"(1\d|20)\d\d([-._]\d\d){0,2}")
_FILLERS = ("data", "dataset", "set", "split", "part", "shard")
_MARKS = "-._ ="


class Name(NamedTuple):
    split: str | None
    stem: str
    """Without suffixes, a split's word or a shard's number. It is empty if the name says nothing else."""


def clean(name: str) -> str:
    return printable(name).replace("\n", "\\n")


def suffix_of(name: str) -> str:
    return splitext(plain_name(name))[1].lower()


def format_of(name: str) -> str:
    """json, csv, parquet, arrow, tokens or text."""
    return "tokens" if name.lower().endswith((".npy", ".bin")) else _FORMATS.get(suffix_of(name), "text")


def is_source(name: str) -> bool:
    """Whether it is a program's source, where `train` and `test` name no splits."""
    return _SOURCE.fullmatch(suffix_of(name)) is not None


def is_page(name: str) -> bool:
    return suffix_of(name) in (".md", ".mdx", ".rst")


def is_counted(name: str) -> bool:
    """As the Hub names its shards: `-00003-of-00010`."""
    return _COUNTED.search(name) is not None


@lru_cache(2**16)
def stem_of(name: str) -> str:
    """A file's name without its suffixes. `enwik8.train` and `wiki.003` have none."""
    stem, suffix = splitext(plain_name(name))
    return stem + suffix if suffix[1:].lower() in SPLIT_WORDS or suffix[1:].isdigit() else _CODEC.sub("", stem)


def _tidy(stem: str) -> str:
    stem = re.sub(rf"([{_MARKS}])[{_MARKS}]+", r"\1", stem).strip(_MARKS)
    return "" if stem.lower() in _FILLERS else stem


def without_split(stem: str) -> Name:
    """Beside a split's word, any number at the end is a shard's."""
    stem = _COUNTED.sub("", stem)
    if not (words := list(_SPLIT.finditer(stem))):
        return Name(None, stem)
    word = words[-1]
    rest = re.sub(rf"[{_MARKS}\d]*$", "", _SHARD.sub("", stem[word.end() :]))
    return Name(word[1].lower(), _tidy(stem[: word.start()] + rest))


def without_shards(stems: Collection[str], folders: bool = False) -> dict[str, str]:
    """The stems that are those of numbered shards, each with what is left of it.

    `-00003-of-00010` and `part-0` say so. Any other number of a file has to be padded with zeros, or be the whole of
    the name, and have a fellow. `grade1`, `python3`, `topic_01` and `2019` stay as they are.
    """
    found = {}
    families: dict[str, dict[str, str]] = {}
    for stem in stems:
        if (rest := _SHARD.sub("", _COUNTED.sub("", stem))) != stem:
            found[stem] = _tidy(rest)
        elif not folders and (number := _NUMBER.search(stem)) and not _NUMBERED_TOPIC.search(stem):
            families.setdefault(_tidy(stem[: number.start()]), {})[stem] = number[0]
    for rest, numbers in families.items():
        padded = any(re.match(r"0\d|\d{5}", number) for number in numbers.values())
        dated = all(_YEAR.fullmatch(number) for number in numbers.values())
        if len(numbers) > 1 and not dated and (padded or not rest):
            found |= dict.fromkeys(numbers, rest)
    counts = Counter(found.values())
    found = {stem: rest for stem, rest in found.items() if counts[rest] > 1 or is_counted(stem)}
    # Beside `books-0000` and `books-0001`, `wiki-0000` is a topic's only shard.
    numbered = ((stem, number, rest) for rest, numbers in families.items() for stem, number in numbers.items())
    return found | {stem: rest for stem, number, rest in numbered if found and rest and number.startswith("000")}
