"""The records of a file, a data set, a list or a function, each with its place."""

import inspect
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from selftaught.errors import UserError, listed
from selftaught.files import functions
from selftaught.files.delimited import read_delimited
from selftaught.files.records import Broken, Record, is_parquet, read_parquet, read_records

ENDLESS_RECORDS, ENDLESS_SECONDS = 1_000_000, 30
"""Beyond either, a generator is taken to have no end."""

_JSON, _DELIMITED, _PARQUET = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), (".parquet", ".pq")
_KINDS = "a JSONL, JSON, CSV, TSV or Parquet file, a datasets.Dataset, a list of prompts, or a function that makes them"


class Source(NamedTuple):
    records: Iterator[Record | Broken]
    title: str
    """For messages."""
    unit: str = "record"
    """What a record's number counts."""
    is_text: bool = False
    """Whether every field is text, so that lists and mappings have to be written out."""


def open_source(source: Any, what: str, count: int | None) -> Source:
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _names_file(source)):
        return _open_file(Path(source).expanduser(), what)
    title = f"{what} ({source})" if isinstance(source, str) else what
    source = functions.find(source, what) if isinstance(source, str) else source
    values = _guarded(_made_by(source, title, count) if callable(source) else _items(source, title, count), title)
    return Source((Record(number, value) for number, value in enumerate(values, start=1)), title)


def _suffix(name: str) -> str:
    return os.path.splitext(name.lower().removesuffix(".gz"))[1]


def _names_file(name: str) -> bool:
    if ".py:" in name or name.endswith(".py"):
        return False
    is_dotted = all(map(str.isidentifier, parts := name.replace(":", ".").split("."))) and len(parts) > 1
    return not is_dotted or _suffix(name) in _JSON + _DELIMITED + _PARQUET or os.path.exists(name)


def _open_file(path: Path, what: str) -> Source:
    title, suffix = f"{what} ({path})", _suffix(path.name)
    if os.path.isdir(path):
        raise UserError(f"{title} is a folder. Give {_KINDS}.")
    if not os.path.exists(path):
        raise UserError(f"{title}: there is no such file. {functions.near_file(path) or f'Give {_KINDS}.'}")
    if not path.is_file():
        raise UserError(f"{title} is a pipe or a device, which a resumed run could not read again. Give a file.")
    if suffix in _PARQUET or is_parquet(path):
        return Source(read_parquet(path), title, "row")
    if suffix in _DELIMITED:
        return Source(read_delimited(path, "prompt"), title, "line", is_text=True)
    if suffix in _JSON:
        return Source(read_records(path, distinct=True), title, "line")
    raise UserError(f"{title} must end in .jsonl, .json, .csv, .tsv or .parquet, with .gz if it is compressed.")


def _guarded(values: Iterator[Any], title: str) -> Iterator[Any]:
    try:
        yield from values
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"{title} raised {functions.described(error)}.") from error


def _is_one_prompt(value: Any) -> bool:
    if isinstance(value, list | tuple):
        first = value[0] if value else None
        return isinstance(first, Mapping) and "role" in first and "prompt" not in first
    if isinstance(value, Mapping) and not _has_splits(value):
        prompt = value.get("prompt")
        return not isinstance(prompt, list) or _is_one_prompt(prompt)
    return isinstance(value, str)


def _has_splits(value: Any) -> bool:
    return any(kind.__name__.endswith("DatasetDict") for kind in type(value).__mro__)


def _made_by(function: Any, title: str, count: int | None) -> Iterator[Any]:
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise UserError(f"{title} is called without arguments, but it is {error}. Give that a default.") from error
    except ValueError:  # it has no signature to show
        pass
    if not _is_one_prompt(made := function()):
        yield from _items(made, f"What {title} returned", count)
        return
    if count is None:
        raise UserError(f"{title} returns one prompt. Return a list, or set a count of prompts to call it so often.")
    yield deepcopy(made)
    yield from (deepcopy(function()) for _ in range(count - 1))


def _items(values: Any, title: str, count: int | None) -> Iterator[Any]:
    if _has_splits(values):
        raise UserError(f"{title} is a DatasetDict. Give one of its splits: {listed(map(str, values))}.")
    if isinstance(values, Mapping):
        raise UserError(f"{title} is a mapping of {listed(map(str, values))}. Give a list with one for each prompt.")
    if _is_one_prompt(values):
        raise UserError(f"{title} is the messages of one prompt. Give a list of such lists.")
    if isinstance(values, Set):
        raise UserError(f"{title} is a set, whose order differs from one start to the next. Give a list.")
    if isinstance(values, list | tuple) and values and all(map(_is_file_name, values)):
        raise UserError(f"{title} is a list of files. Join them in one, or give a function that reads them.")
    if hasattr(values, "iloc") and hasattr(values, "columns"):  # a DataFrame goes through its columns' names
        return iter(values.to_dict("records"))
    if rows := getattr(values, "to_pylist", None) or getattr(values, "to_dicts", None):  # Arrow and Polars
        return iter(rows())
    if isinstance(values, Sized) and not isinstance(values, Iterable) and hasattr(values, "__getitem__"):
        return (values[index] for index in range(len(values)))
    if isinstance(values, bytes) or not isinstance(values, Iterable):
        raise UserError(f"{title} is of the type {type(values).__name__}. Give {_KINDS}.")
    return iter(values) if isinstance(values, Sized) else _finite(iter(values), title, count)


def _is_file_name(value: Any) -> bool:
    named = isinstance(value, str) and " " not in value and _suffix(value) in _JSON + _DELIMITED + _PARQUET
    return named or isinstance(value, os.PathLike)


def _finite(values: Iterator[Any], title: str, count: int | None) -> Iterator[Any]:
    began = time.monotonic()
    for number, value in enumerate(islice(values, count)):
        if count is None and (number == ENDLESS_RECORDS or (number and time.monotonic() - began > ENDLESS_SECONDS)):
            raise UserError(f"{title} has not ended after {number:,} prompts. Set a count of prompts to take from it.")
        began = began if number else time.monotonic()  # it may load something first
        yield copied(value)  # a generator may change and yield one object again and again


def copied(value: Any) -> Any:
    """`deepcopy`, several times as fast on what JSON holds."""
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if kind is dict:
        return {key: copied(each) for key, each in value.items()}
    if kind is list:
        return [copied(each) for each in value]
    try:
        return deepcopy(value)
    except TypeError:  # such as a connection
        return value
