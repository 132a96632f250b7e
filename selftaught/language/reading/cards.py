"""A data set's card: the YAML at the top of its README.md, whose `configs` name the files of each split."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from selftaught.errors import UserError, did_you_mean, explained, listed
from selftaught.files.text import read_text
from selftaught.language.reading.companions import is_paper
from selftaught.language.reading.layout import Parts
from selftaught.language.reading.names import SPLIT_WORDS, without_split

CARD = "README.md"
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)


class Selection(NamedTuple):
    files: dict[Parts, str]
    """Each file that is read, by the place at which `Layout` is to see it."""
    declared: int | None = None
    note: str = ""
    others: Sequence[str] = ()
    """The files that are not read."""


def select(root: Path, names: list[str], choice: str | None, title: str, or_all: bool) -> Selection:
    """The files of the configurations in `choice`, or else of the default one. `names` are paths from `root`.

    With `or_all`, a data set that lacks a default's files gives all its configurations, unless they share files.
    """
    configs = _configs(root / CARD) if CARD in names else {}
    wanted = list(dict.fromkeys(part.strip() for part in choice.split(","))) if choice else []
    if wanted and not all(name in configs for name in wanted):
        return _by_patterns(wanted, names, list(configs), title)
    if not any(each.get("data_files") or each.get("data_dir") for each in configs.values()):
        return Selection({tuple(name.split("/")): name for name in names})
    defaults = [name for name, each in configs.items() if name == "default" or each.get("default")][:1]
    if or_all and not wanted:
        # A local copy may hold just some of them, or have been converted.
        present = [name for name, each in configs.items() if _splits(each, names, f"{title}:{name}")]
        if not present:
            note = "its card names none of the files that are here, so all are read"
            return Selection({tuple(name.split("/")): name for name in names}, None, note)
        defaults = [name for name in defaults if name in present]
    chosen = wanted or defaults or list(configs)
    remedy = f"Choose one as in {title}:{chosen[0]}, or several with commas between them."
    if len(chosen) > 1 and not (wanted or or_all):
        raise UserError(f"{title} has the configurations {listed(configs, 40)}. {remedy}")
    found = {name: _splits(configs[name], names, f"{title}:{name}") for name in chosen}
    found = {name: splits for name, splits in found.items() if splits or wanted}
    if empty := [name for name in chosen if not found.get(name)] if wanted or not found else []:
        raise UserError(f"{root / CARD} names files for the configuration {empty[0]}, and there are none.")
    uses = Counter(file for splits in found.values() for file in splits)
    if shared := [name for name, splits in found.items() if any(uses[file] > 1 for file in splits)]:
        raise UserError(f"The configurations {listed(shared)} of {title} share files. {remedy}")
    files = {}
    for name, splits in found.items():
        depth = _shared_folders(splits)
        for file, split in splits.items():
            files[(*[name] * (len(found) > 1), *filter(None, [split]), *file.split("/")[depth:])] = file
    is_declared = all(split for splits in found.values() for split in splits.values())
    note = f"read as its card's configuration{'s' * (len(found) > 1)} {listed(found)}"
    note += f", of {listed(configs)}" * (len(found) < len(configs))
    return Selection(
        files, int(len(found) > 1) if is_declared else None, note, [name for name in names if name not in uses]
    )


def with_inner_cards(root: Path, selection: Selection, notes: list[str]) -> Selection:
    """In a folder of data sets, each one's own card names its files and splits."""
    files, others = dict(selection.files), list(selection.others)
    for folder in [place[0] for place in files if place[1:] == (CARD,)]:
        names = ["/".join(place[1:]) for place in files if place[0] == folder]
        try:
            inner = select(root / folder, names, None, str(root / folder), or_all=True)
        except UserError as error:
            notes.append(f"{root / folder}: its card is not applied, so all its files are read. {error}")
            continue
        if inner.note:
            notes.append(f"{root / folder}: {inner.note}")
            files = {place: name for place, name in files.items() if place[0] != folder}
            files |= {(folder, *place): f"{folder}/{name}" for place, name in inner.files.items()}
            others += [f"{folder}/{name}" for name in inner.others]
    return selection._replace(files=files, others=others)


def _shared_folders(files: Iterable[str]) -> int:
    return len(Path(os.path.commonpath([os.path.dirname(file) for file in files])).parts)


def _by_patterns(patterns: list[str], names: list[str], configs: list[str], title: str) -> Selection:
    for pattern in patterns:
        if not _matching([pattern, f"{pattern.rstrip('/')}/**"], names):
            known = f"Its configurations are {listed(configs, 40)}." if configs else f"It has {listed(names)}."
            raise UserError(
                f"{title} has no configuration, folder or file {pattern!r}. {known} "
                f"{did_you_mean(pattern, configs or names)}".rstrip()
            )
    taken = _matching([*patterns, *(f"{pattern.rstrip('/')}/**" for pattern in patterns)], names)
    depth = _shared_folders(taken)
    files = {tuple(name.split("/")[depth:]): name for name in taken}
    return Selection(files, None, f"read as far as it matches {listed(patterns)}", sorted({*names} - {*taken}))


def _configs(card: Path) -> dict[str, dict[str, Any]]:
    try:
        front = _FRONT_MATTER.match(read_text(card, lambda note: None))
    except UserError:  # it is no card, and is reported if it is read as text
        return {}
    if not front or not re.search("^configs:", front[1], re.MULTILINE):
        return {}
    with explained(f"The YAML at the top of {card} is invalid", yaml.YAMLError):
        configs = yaml.safe_load(front[1]).get("configs")
    entries = [each for each in configs if isinstance(each, dict)] if isinstance(configs, list) else []
    return {str(each.get("config_name", "default")): each for each in entries}


def _splits(config: dict[str, Any], names: list[str], title: str) -> dict[str, str | None]:
    """Each file's split, if the card names it. A file that is in two is held out."""
    listing = config.get("data_files") or "**"
    if isinstance(listing, dict):
        listing = [{"split": split, "path": path} for split, path in listing.items()]
    found: dict[str, str | None] = {}
    for entry in listing if isinstance(listing, list) else [listing]:
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else (None, entry)
        paths = paths if isinstance(paths, list) else [paths]
        if not all(isinstance(each, str) for each in paths):
            raise UserError(f"The card of {title} has {entry!r} in its data_files. Each needs a split and a path.")
        patterns = [os.path.normpath(os.path.join(config.get("data_dir") or "", each)) for each in paths]
        is_held = SPLIT_WORDS.get(without_split(str(split)).split or "", "train") != "train"
        for name in _matching(patterns, names):
            if (name not in found or is_held) and not is_paper(os.path.basename(name)):
                found[name] = None if split is None else str(split)
    return found


def _matching(patterns: Sequence[str], names: list[str]) -> list[str]:
    from fsspec.utils import glob_translate

    with explained(f"Cannot match the files {listed(patterns)}", ValueError, re.error):
        matches = re.compile("|".join(f"(?:{glob_translate(pattern)})" for pattern in patterns)).match
    return list(filter(matches, names))
