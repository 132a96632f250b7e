"""The files that come with a data set and are none of its text, and the arrays that hold no tokens."""

import re
from collections.abc import Collection, Sequence

from selftaught.language.reading.names import format_of, is_page, is_source, suffix_of

SCRIPTS = 2
"""A data set may come with so many source files. A folder with more is a source tree."""

_PAPERS = re.compile(
    r"((?i:readme)|LICEN[CS]E|COPYING|NOTICE|CITATION|CHANGELOG|AUTHORS)([-_.][-\w.]*)??(\.(md|txt|rst|cff|bib))?"
    r"|(?i:licen[cs]e(\.(md|txt))?|data(set)?[-_]?(sheet|card)\.(md|txt|rst))"
    r"|dataset_(infos?|dict)\.json|_SUCCESS|_(common_)?metadata|(?i:(md5|sha\d*|check)sums?(\.txt)?|.*\.(md5|sha\d+))"
)
_SIDE_FILES = re.compile(
    r"(state|meta|stats|config|manifest|vocab|special_tokens_map|added_tokens|tokenizer\w*)\.json|merges\.txt"
    r"|metadata\.(jsonl?|csv)|.*\.(pkl|idx|model|lock)|(prepare|download|tokeni[sz]e)\w*\.(py|sh)"
)
_CARD_FOLDERS = ("assets", "figures", "images", "img", "docs", "scripts")
_DERIVED = re.compile(r"cache-[0-9a-f]+\w*\.arrow")
_WEIGHTS = re.compile(r"model|weights|optimi[sz]er|scheduler|training_args|checkpoint|ckpt|embedding", re.IGNORECASE)


def is_paper(name: str) -> bool:
    return _PAPERS.fullmatch(name) is not None and (name.startswith("dataset_") or format_of(name) == "text")


def may_accompany(name: str) -> bool:
    return is_paper(name) or is_source(name) or any(each.fullmatch(name) for each in (_SIDE_FILES, _DERIVED))


def left_out(names: Sequence[str], rest: Collection[str], has_splits: bool) -> dict[str, str]:
    """Which of a folder's files that `may_accompany` do, and why. `rest` names the other files in it and below it."""
    if not rest:
        return {}
    is_set = has_splits or all(format_of(name) != "text" for name in rest)
    sources = [name for name in (*names, *rest) if is_source(name)]
    scripts = len(sources) <= SCRIPTS and not any(map(is_source, rest))
    is_prose = not sources and not any(map(is_page, rest))
    found = {}
    for name in names:
        if _DERIVED.fullmatch(name) and "dataset_info.json" in names:
            found[name] = "a copy that `datasets` made for a `map` or a `filter`"
        elif (is_paper(name) and (is_set or is_prose)) or (_SIDE_FILES.fullmatch(name) and is_set):
            found[name] = "it comes with the data set and is none of its text"
        elif is_source(name) and has_splits and scripts:
            found[name] = "a script beside the data set's splits"
    return found


def is_beside_data(name: str, is_folder: bool) -> bool:
    """Whether it is none of the data, in a repository that has its shards in `data`."""
    return name in _CARD_FOLDERS if is_folder else format_of(name) == "text" or suffix_of(name) == ".json"


def is_weights(name: str) -> bool:
    return _WEIGHTS.search(name) is not None
