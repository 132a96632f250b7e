"""The fields of a record: reaching one by its dotted name, and the text that a field or a usual record holds."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from selftaught.errors import UserError

ABSENT: Any = object()
BODIES, CHATS = ("text", "content"), ("messages", "conversations", "conversation")
INSTRUCTION = ("instruction", "input", "output")
USUAL = (*BODIES, *CHATS, *INSTRUCTION)
_SAID = ("content", "value", "text")
"""Where a message, or a part of one, has its words."""
_DEPTH = 8


@dataclass(frozen=True)
class Fields:
    """Where each record has its text and its topic."""

    text: str | None = None
    topic: str | None = None
    optional: bool = False
    """Whether a file that lacks them is read by the usual rules, as a target or an evaluation corpus is."""
    legacy: bool = False
    """Whether the corpus is found and read by the rules of `legacy.py`, for a run that began under them."""

    def __post_init__(self) -> None:
        for setting, name in (("text_field", self.text), ("topic_field", self.topic)):
            if name is not None and not (isinstance(name, str) and name.strip(" ,")):
                raise UserError(f"{setting} is {name!r}. Give the name of a field, or null.")


USUAL_FIELDS = Fields()


def _opened(value: Any) -> Any:
    """An object, where it was stored as a JSON string or as a parquet map."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return dict(value) if isinstance(value, list) and value and isinstance(value[0], tuple) else value


def reach(value: Any, name: str) -> Any:
    """The field `name`, or `ABSENT`. A dot leads into an object or to a list's items, unless it is part of a key."""
    if not isinstance(value, dict) and isinstance(value := _opened(value), list):
        index, dot, rest = name.partition(".")
        if index.isdecimal():
            return ABSENT if int(index) >= len(value) else reach(value[int(index)], rest) if dot else value[int(index)]
        return [found for each in value if (found := reach(each, name)) is not ABSENT] or ABSENT
    if not isinstance(value, dict):
        return ABSENT
    if name in value:
        return value[name]
    dot_at = len(name)
    while (dot_at := name.rfind(".", 0, dot_at)) >= 0:
        if name[:dot_at] in value and (found := reach(value[name[:dot_at]], name[dot_at + 1 :])) is not ABSENT:
            return found
    return ABSENT


def leaves(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each innermost value, after the name that reaches it."""
    if depth < _DEPTH and isinstance(inner := _opened(value), dict | list) and inner:
        for key, each in inner.items() if isinstance(inner, dict) else ((None, each) for each in inner):
            yield from leaves(each, name if key is None else f"{name}.{key}" if name else str(key), depth + 1)
    elif name:
        yield name, value


def names_in(records: Iterable[Any]) -> list[str]:
    return list({name: None for record in records for name, _ in leaves(record)})


def words_of(value: Any, depth: int = 0) -> str | None:
    """A string; or the items of a list on separate lines, be they strings, messages or the parts of a message."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if depth > _DEPTH:
        return None
    if isinstance(value, dict):
        return next((found for key in _SAID if (found := words_of(value.get(key), depth + 1)) is not None), None)
    lines = [words_of(each, depth + 1) for each in value] if isinstance(value, list) else []
    return "\n".join(kept) if (kept := [line for line in lines if line is not None]) else None


def usual_text(record: Any) -> str | None:
    """The text of a record in one of the forms that need no guess."""
    if not isinstance(record, dict):
        return record if isinstance(record, str) else None
    blank = None
    for key in BODIES:
        if body := words_of(record.get(key)):
            return body
        blank = blank if body is None else body
    for key in CHATS:
        if isinstance(chat := _opened(record.get(key)), list | dict) and (said := words_of(chat)) is not None:
            return said
    parts: list[Any] = [record.get("instruction"), record.get("input") or "", record.get("output")]
    return "\n".join(parts) if all(isinstance(part, str) for part in parts) else blank
