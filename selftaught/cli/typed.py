"""Reads each value as the type of its setting asks: `1e3` is 1000 for a count, and `010` or `no` is text for a name.

jsonargparse has no hook for its basic types, and reads text as YAML 1.1 wherever a type allows it. So its private
`adapt_typehints` is wrapped while a command line is parsed. `tests/test_configs.py` fails when that function changes.
"""

import enum
import os
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal, Union, get_args, get_origin

import jsonargparse
import yaml
from jsonargparse import _typehints

from selftaught.errors import UserError
from selftaught.files import scalars
from selftaught.files.yaml_files import Blank, dump_yaml, load_settings

MODE = "selftaught"
_adapt = _typehints.adapt_typehints
_NO_FIT = object()


def _load(text: str) -> Any:
    """The parser tries any text as YAML, a prompt as much as a flag's mapping or a file that a setting names."""
    try:
        value = load_settings(text, "the value")
    except UserError as error:
        if isinstance(error.__cause__, yaml.YAMLError):
            raise error.__cause__ from None
        raise
    is_text = value is None  # a comment, or `~`. The parser itself reads `null`.
    is_text |= isinstance(value, dict) and bool(value) and all(isinstance(each, Blank) for each in value.values())
    return text if is_text else value


jsonargparse.set_loader(MODE, _load, (yaml.YAMLError,))
jsonargparse.set_dumper(MODE, dump_yaml)


@contextmanager
def by_type() -> Iterator[None]:
    before, _typehints.adapt_typehints = _typehints.adapt_typehints, _adapted  # type: ignore[assignment]
    try:
        yield
    finally:
        _typehints.adapt_typehints = before


def untyped(value: Any) -> Any:
    """For a setting that declares no type. There `1e3` is a count, since an integer can also serve as a number."""
    if isinstance(value, Blank):
        return None
    if type(value) is dict:
        return {untyped(key): untyped(each) for key, each in value.items()}
    if type(value) is list:
        return list(map(untyped, value))
    return scalars.whole(value) if _is_short_count(value) else scalars.bare(value)


def _is_short_count(value: Any) -> bool:
    in_short = isinstance(value, scalars.Spelled) and isinstance(value, float) and "e" in value.text.lower()
    return in_short and 1 < (scalars.whole(value) or 0) <= 2**53


def _adapted(value: Any, hint: Any, *args: Any, **options: Any) -> Any:
    kinds = get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)
    if _typehints.accepts_any_value(hint):
        if isinstance(value, str):
            # The whole of a setting may be a flag's, and so not yet read. A part of one has been.
            return untyped(scalars.meaning(str(value))) if options.get("orig_val") is value else value
        value = untyped(value)
    elif isinstance(value, Blank) or (isinstance(value, str) and value in ("~", "Null", "NULL") and str not in kinds):
        value = None
    elif type(value) in (bool, int, float, str) or isinstance(value, scalars.Spelled):
        for kind in kinds if isinstance(value, str) else sorted(kinds, key=_takes_text):
            if (fitted := _fitted(value, kind, kinds)) is not _NO_FIT:
                return _adapt(fitted, kind, *args, **options)
        if hint in (int, float):
            raise ValueError(f"Expected a {'whole ' * (hint is int)}number. Got value: {value}")
        value = value if len(kinds) > 1 else scalars.bare(value)
    elif isinstance(origin := get_origin(hint) or hint, type) and issubclass(origin, Mapping):
        keys, values = get_args(hint) if len(get_args(hint)) == 2 else (Any, Any)
        value = _mapping(value, keys, values)
        if isinstance(value, _typehints.NestedArg) and _typehints.accepts_any_value(values):
            value = _with_entry(options.get("prev_val"), value.key, value.val)  # or `a.b` would drop the rest of `a`
    elif type(value) is dict and timedelta in kinds:  # which would write the mapping out as text
        return _adapted(value, dict[str, int], *args, **options)
    elif hint in (list, tuple, set):
        value = untyped(value)
    elif isinstance(value, _typehints.NestedArg) and "." in value.key and not isinstance(value.val, str):
        value = value._replace(val=dump_yaml(value.val).removesuffix("...\n").strip())  # or None would become "None"
    return _adapt(value, hint, *args, **options)


def _takes_text(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, str | os.PathLike | enum.Enum)


def _fitted(given: Any, kind: Any, kinds: tuple[Any, ...]) -> Any:
    value = scalars.meaning(given.strip()) if isinstance(given, str) else given
    text, number = given if isinstance(given, str) else scalars.spelling(given), scalars.bare(value)
    if kind is str or (_takes_text(kind) and not isinstance(given, str)):
        return text
    if get_origin(kind) is Literal:
        options = get_args(kind)
        return next((each for each in (scalars.bare(given), text, number) if each in options), _NO_FIT)
    if kind is int and type(number) is float and (float not in kinds or number > 1):  # 1.0 is a share
        return _NO_FIT if (whole := scalars.whole(value)) is None else whole
    return number if type(number) is kind or (kind is float and type(number) is int) else _NO_FIT


def _with_entry(mapping: Any, key: str, value: Any) -> dict[Any, Any]:
    before, (outer, dot, inner) = mapping if isinstance(mapping, dict) else {}, key.partition(".")
    return before | {outer: _with_entry(before.get(outer), inner, value) if dot else value}


def _mapping(value: Any, keys: Any, values: Any) -> Any:
    anything = _typehints.accepts_any_value(values)
    if isinstance(value, _typehints.NestedArg):
        inner = untyped(scalars.meaning(value.val)) if anything and isinstance(value.val, str) else value.val
        return value._replace(key=str(scalars.count(value.key)) if keys is int else value.key, val=inner)
    if type(value) is not dict:
        return value
    if keys is int:
        named: dict[Any, Any] = {scalars.count(str(key)): each for key, each in value.items()}
    else:
        named = {
            scalars.spelling(key) if keys is str and isinstance(key, int | float) else key: each
            for key, each in value.items()
        }
    if len(named) < len(value):
        raise ValueError(f"Two of the keys {', '.join(map(str, value))} are the same.")
    return untyped(named) if anything else {scalars.bare(key): each for key, each in named.items()}
