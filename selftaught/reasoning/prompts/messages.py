"""A record's `prompt` as text or as plain messages, whichever way its file held it."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from selftaught.errors import UserError, listed
from selftaught.files.text import is_damaged

Messages = list[dict[str, Any]]
SYSTEM_ROLES = ("system", "developer")
ROLES = frozenset({*SYSTEM_ROLES, "user", "assistant", "tool"})
_STRING_OR_GAP = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|(\}\s+(?=\{))""")
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:""")


def is_written_out(text: str) -> bool:
    """Whether it is a list of messages in JSON or in Python."""
    return _WRITTEN_OUT.match(text) is not None


def parsed(cell: str) -> Any:
    """The value in a CSV cell of JSON, or of Python as pandas writes it."""
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            return ast.literal_eval(_STRING_OR_GAP.sub(_with_comma, cell.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise UserError(f"the cell that begins {cell[:30]!r} is neither JSON nor a Python literal") from error


def _with_comma(match: re.Match[str]) -> str:
    """NumPy's arrays have none between their items."""
    return "}, " if match[1] else match[0]


def prompt_in(value: Any) -> str | Messages:
    """Raises a `UserError` that says what is wrong with it, without the place."""
    if not isinstance(value, str) and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or (isinstance(value, str | list | tuple) and not value):
        raise UserError("the prompt is empty")
    if isinstance(value, str):
        if value.isspace():
            raise UserError("the prompt is empty")
        return _text(value)
    if not isinstance(value, list | tuple) or not all(isinstance(each, Mapping) for each in value):
        raise UserError(f"the prompt is {repr(value)[:60]}, and must be text or a list of messages")
    messages = [_message(each) for each in value]
    if not any(each["content"].strip() for each in messages if each["role"] not in SYSTEM_ROLES):
        raise UserError("the prompt is empty, but for any system message")
    return messages


def _text(text: str) -> str:
    if is_damaged(text):
        raise UserError("the prompt holds half of a surrogate pair, which no tokenizer takes")
    return str(text)


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    # Parquet gives every message the keys of all the others.
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content", "" if "tool_calls" in message else None)
    if not isinstance(message.get("role"), str) or content is None:
        raise UserError(f"a message needs a role and a content, and one has: {listed(map(str, message)) or 'nothing'}")
    if not isinstance(content, str):
        parts = content.tolist() if hasattr(content, "tolist") else content
        content = "".join(map(_part, parts if isinstance(parts, list | tuple) else [parts]))
    message["content"] = _text(content)
    return message


def _part(part: Any) -> str:
    if isinstance(part, Mapping) and part.get("type") in ("text", "input_text", None):
        part = part.get("text", part)
    if not isinstance(part, str):
        raise UserError(f"a message holds {repr(part)[:60]}, and only text can be trained on")
    return part
