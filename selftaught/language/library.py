"""Finds a library's topics and their files: from an index, a plain folder, one file, or Python's own source."""

import os
import sysconfig
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from selftaught.errors import UserError, explained
from selftaught.files.records import read_json
from selftaught.language.documents import USUAL_FIELDS, Fields
from selftaught.machine.console import printable
from selftaught.sampling.base import MAX_LEVEL

STANDARD_LIBRARY = "python-stdlib"
TOPIC_LIMIT = 10_000

_INDEX_DEPTH = 20
_LITTER = {"__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}
# Tests, third-party code and generated tables.
_NOT_STANDARD = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings", "pydoc_data"}


@dataclass(frozen=True)
class Topic:
    name: str
    files: tuple[Path, ...]
    level: int = 1


@dataclass(frozen=True)
class Library:
    """`notes` name what was passed over."""

    root: Path
    topics: list[Topic]
    notes: list[str] = field(default_factory=list)
    splits: dict[Path, str] = field(default_factory=dict)
    """Train, validation or test, for the files of a corpus that has splits of its own."""


def find_library(corpus: str | Path, fields: Fields = USUAL_FIELDS) -> Library:
    library = _standard_library() if corpus == STANDARD_LIBRARY else _library_at(Path(corpus).expanduser().absolute())
    if len(library.topics) > TOPIC_LIMIT:
        raise UserError(
            f"{library.root} has {len(library.topics):,} topics, and the limit is {TOPIC_LIMIT:,}. "
            "Each top-level file is a topic: group the files in subfolders."
        )
    return library


def _library_at(path: Path) -> Library:
    if not os.path.exists(path):
        raise UserError(f"The corpus {path} does not exist. Give a folder, a file or {STANDARD_LIBRARY}.")
    for index in [path / "indice.json", path / "index.json"] if path.is_dir() else [path]:
        if index.is_file() and (index.name == "indice.json" or (index.name == "index.json" and _is_index(index))):
            return _indexed_library(index)
    notes: list[str] = []
    children = _visible(path) if path.is_dir() else [path]
    claims = Counter(name for child in children for name in {child.name, _short_name(child)})
    names = [_short_name(child) if claims[_short_name(child)] == 1 else child.name for child in children]
    topics = [Topic(_clean(name), tuple(_files(child, notes))) for name, child in zip(names, children, strict=True)]
    return Library(path, topics, notes)


def _is_index(path: Path) -> bool:
    """Other programs leave an index.json too, and it may hold records."""
    try:
        content = read_json(path, notice=lambda note: None)
        return any(_field(entry, "archivo", "file") for _, entry in _index_entries(content))
    except UserError as error:
        if "Extra data" in str(error):
            return False
        raise


def _short_name(path: Path) -> str:
    return path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem


def _clean(name: str) -> str:
    return printable(name).replace("\n", "\\n")


def _visible(folder: Path) -> list[Path]:
    with explained(f"Cannot read {folder}"):
        names = sorted(os.listdir(folder))
    return [folder / name for name in names if not name.startswith(".") and name not in _LITTER]


def _files(top: Path, notes: list[str]) -> Iterator[Path]:
    """The files at or below `top` in name order. Links are followed, to each folder once."""
    pending, entered = [top], set()
    while pending:
        path = pending.pop()
        if os.path.isfile(path):
            yield path
        elif not os.path.isdir(path):
            notes.append(f"{path}: skipped, a broken link or not a regular file")
        elif (path / ".lock").is_file() and (path / "checkpoints").is_dir():
            continue  # a run directory, whose files change as it trains
        elif (real := path.resolve()) not in entered and not (path != top and top.resolve().is_relative_to(real)):
            entered.add(real)
            pending += reversed(_visible(path))


def _field(entry: Any, spanish: str, english: str, default: Any = None) -> Any:
    if not isinstance(entry, dict):
        return default
    return next((entry[key] for key in (spanish, english) if entry.get(key) is not None), default)


def _index_entries(index: Any, category: str = "topics", depth: int = 0) -> list[tuple[str, Any]]:
    """Each entry, after a description of where it stands. Categories may be grouped."""
    if isinstance(index, dict) and depth < _INDEX_DEPTH:
        return [found for name, inner in index.items() for found in _index_entries(inner, name, depth + 1)]
    # Deeper down, a list of objects may be metadata.
    if isinstance(index, list) and any(
        isinstance(e, dict) and (depth <= 1 or _field(e, "archivo", "file")) for e in index
    ):
        return [(f"entry {number} of {category!r}", entry) for number, entry in enumerate(index, start=1)]
    return []


def _indexed_library(index: Path) -> Library:
    if not (entries := _index_entries(read_json(index))):
        raise UserError(
            f"{index} lists no topics. Each category is a list of entries with a `nombre` and an `archivo`."
        )
    topics: dict[str, Topic] = {}
    notes: list[str] = []
    for place, entry in entries:
        where = f"{index}, {place}"
        name, file = _field(entry, "nombre", "name"), _field(entry, "archivo", "file")
        level = _field(entry, "nivel", "level", 1)
        if not isinstance(name, str) or not name.strip():
            raise UserError(f"{where}: a topic needs a `nombre` or `name`.")
        if (name := _clean(name)) in topics:
            raise UserError(f"{where}: the topic {name!r} is listed twice. Names are shared by all categories.")
        if str(level).strip().removesuffix(".0") not in map(str, range(1, MAX_LEVEL + 1)):
            raise UserError(f"{where}: the level of {name!r} is {level!r}; use a whole number from 1 to {MAX_LEVEL}.")
        path = index.parent / file.replace("\\", "/") if isinstance(file, str) and file else None
        if path is not None and os.path.exists(path):
            files = tuple(_files(path, notes))
        elif _field(entry, "tiene_datos", "has_data") is False:
            files = ()
        else:
            fault = "names no `archivo` or `file`" if path is None else f"names {path}, which does not exist"
            raise UserError(f"{where}: {name!r} {fault}. Mend the entry, or mark it with `tiene_datos`: false.")
        topics[name] = Topic(name, files, int(float(level)))
    return Library(index.parent, list(topics.values()), notes)


def _standard_library() -> Library:
    """One topic per package, and `modules` for the top-level files."""
    root = Path(sysconfig.get_path("stdlib"))
    topics = [Topic("modules", tuple(path for path in sorted(root.glob("*.py")) if "sysconfigdata" not in path.name))]
    for package in _visible(root):
        if (package / "__init__.py").is_file() and package.name not in _NOT_STANDARD and package.name[0] != "_":
            files = sorted(package.rglob("*.py"))
            kept = [path for path in files if _NOT_STANDARD.isdisjoint(path.relative_to(root).parts)]
            topics.append(Topic(package.name, tuple(kept)))
    return Library(root, topics)
