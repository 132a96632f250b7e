"""Which entries of a folder are a data set's splits.

The words are those of `datasets`, which takes every name with `test` in it for a split. Here a name has to have its
counterpart beside it, because a corpus may hold source code, or a topic that is called `test`.
"""

import re
from collections.abc import Collection, Mapping

from selftaught.language.reading.names import SPLIT_WORDS, Name, is_page, suffix_of, without_split

_PLAIN_WORDS = ("train", "validation", "valid", "val", "test", "holdout", "heldout")
"""The others are also what a topic might be called."""
_BUILD_FILES = re.compile(r".*(requirements|constraints).*\.(txt|in)|(Dockerfile|Makefile|tsconfig)\b.*")


def find_splits(stems: Mapping[str, str], shards: Collection[str], declared: bool = False) -> dict[str, Name]:
    """The entries that are splits, given each one's stem. `declared` says that the names are those of splits."""
    parsed = {entry: without_split(stem) for entry, stem in stems.items()}
    # `evaluation.md` among other pages and `requirements-test.txt` are about testing, and no test data.
    has_pages = any(is_page(entry) and not name.split for entry, name in parsed.items())
    for entry in () if declared else stems:
        if _BUILD_FILES.fullmatch(entry) or (has_pages and is_page(entry)):
            parsed[entry] = Name(None, stems[entry])
    others = {entry: Name("train", stems[entry]) for entry, name in parsed.items() if name.split is None}
    claims = {entry: name for entry, name in parsed.items() if name.split}
    if outnumbered := not declared and len({name.stem for name in others.values()}) > len(claims):
        claims = {entry: name for entry, name in claims.items() if name.split in _PLAIN_WORDS}
    trains = {entry: name for entry, name in claims.items() if SPLIT_WORDS[str(name.split)] == "train"}
    held = {entry: name for entry, name in claims.items() if entry not in trains}
    if not held:
        return _settled(trains) if len(trains) == len(stems) else {}
    if declared:
        return _settled(trains | held) if trains or others else {}
    train_stems = {name.stem for name in trains.values()}
    # Among many documents, `test results.txt` owes nothing to `train.txt`.
    exact = {entry for entry in held if outnumbered and suffix_of(entry) == ".txt"}
    paired = {
        entry: name
        for entry, name in held.items()
        if name.stem in train_stems or (entry not in exact and _is_akin(stems[entry], name, train_stems))
    }
    if paired:
        return _settled(trains | paired)
    # The training text may have no word in its name: `wiki.txt` beside `wiki.valid.txt`, or shards beside `val.txt`.
    other_stems = {name.stem for name in others.values()}
    is_one_set = len(other_stems) == 1 and all(entry in shards for entry in others)
    is_plain = any(str(name.split).startswith("val") and not name.stem for name in held.values())
    paired = {
        entry: name
        for entry, name in held.items()
        if (name.stem in other_stems if name.stem else others and (is_one_set or is_plain))
    }
    wanted = {name.stem for name in paired.values()}
    return _settled(paired | {entry: name for entry, name in others.items() if wanted & {"", name.stem}})


def _is_akin(stem: str, name: Name, train_stems: set[str]) -> bool:
    """`test_hard` goes with `train`, and `test` with `train_v2`."""
    if train_stems and not name.stem:
        return True
    return any(stem.lower().startswith(f"{each}{'_' * bool(each)}{name.split}".lower()) for each in train_stems)


def _settled(found: dict[str, Name]) -> dict[str, Name]:
    """With train, validation or test for each word. Beside `test`, `eval` is for validation."""
    words = {name.split for name in found.values()}
    splits = SPLIT_WORDS | (dict.fromkeys(("eval", "evaluation"), "validation") if "test" in words else {})
    return {entry: Name(splits[str(name.split)], name.stem) for entry, name in found.items()}
