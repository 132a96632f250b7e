"""Streaming records, from parquet, JSON Lines or one JSON array, each with the number of its row or line.

ijson counts no lines, cannot go on after a broken record, and refuses NaN, so arrays go through `json`'s own decoder.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import yaml

from selftaught.errors import UserError
from selftaught.files.columnar import PARQUET, read_rows
from selftaught.files.compressed import open_bytes
from selftaught.files.text import Notice, is_damaged, log, open_text, read_text
from selftaught.files.yaml_files import require_distinct_keys

RECORD_LIMIT = 64 * 2**20
"""Characters in one record."""

_HEAD = _CHUNK = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string is harmless
_BAD_JSON = (ValueError, RecursionError)


class _DuplicateKeyError(ValueError):
    pass


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        name = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise _DuplicateKeyError(f"the key {name} is a duplicate, and one would be lost")
    return mapping


_DISTINCT_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_distinct)


class Record(NamedTuple):
    line: int
    value: Any


class Broken(NamedTuple):
    """A line that could not be read."""

    line: int
    reason: str


def _reason(error: Exception) -> str:
    if isinstance(error, _DuplicateKeyError):
        return str(error)
    if isinstance(error, RecursionError):
        return "JSON nested too deeply"
    return f"invalid JSON ({error.msg if isinstance(error, json.JSONDecodeError) else error})"


def read_json(path: Path, notice: Notice = log.warning) -> Any:
    """The one JSON value in a small file."""
    text = read_text(path, notice)
    try:
        return json.loads(text, strict=False, object_pairs_hook=_distinct)
    except _DuplicateKeyError as error:
        with suppress(yaml.YAMLError):  # its parser knows the lines
            if len(text) < _HEAD and (root := yaml.compose(text.replace("\t", " "))):
                require_distinct_keys(root, str(path))
        raise UserError(f"{path}: {error}. Give it once.") from error
    except _BAD_JSON as error:
        raise UserError(f"{path}, line {getattr(error, 'lineno', 1)}: {_reason(error)}.") from error


def read_records(path: Path, notice: Notice = log.warning, *, distinct: bool = False) -> Iterator[Record | Broken]:
    """The records of a JSON Lines file, of a JSON array, or of indented objects that follow one another.

    With `distinct`, a record that holds a key twice is broken.
    """
    decoder = _DISTINCT_DECODER if distinct else _DECODER
    with open_text(path, notice) as stream:
        in_lines = _holds_lines(stream.read(_HEAD))
        stream.seek(0)
        yield from _from_lines(stream, decoder) if in_lines else _from_values(_Window(stream, decoder))


def is_parquet(path: Path) -> bool:
    """By its content, compressed or not."""
    with suppress(UserError), open_bytes(path) as stream:
        return stream.read(len(PARQUET)) == PARQUET
    return False


def read_parquet(path: Path) -> Iterator[Record]:
    return map(Record._make, enumerate(read_rows(path, "parquet"), start=1))


def _holds_lines(head: str) -> bool:
    first, _, rest = (part.strip() for part in head.lstrip().partition("\n"))
    if not first.startswith("["):
        return first != "{" and not (first.startswith("{") and first.endswith(",") and rest.startswith('"'))
    # An array's first line is all of it, or leads on to the next. Any other is a stray line among records.
    return rest.startswith("{") and not first.endswith((",", "[", "{"))


def _from_lines(stream: TextIO, decoder: json.JSONDecoder) -> Iterator[Record | Broken]:
    for number, line in enumerate(iter(lambda: stream.readline(RECORD_LIMIT + 1), ""), start=1):
        if len(line) > RECORD_LIMIT:
            while line and not line.endswith("\n"):
                line = stream.readline(_CHUNK)
            yield Broken(number, f"a record of more than {RECORD_LIMIT:,} characters")
        elif is_damaged(line):
            yield Broken(number, "not valid UTF-8")
        # Joining files that begin with a byte-order mark leaves marks at the start of lines.
        elif line := line.lstrip("\ufeff").strip():
            try:
                yield Record(number, decoder.decode(line))
            except _BAD_JSON as error:
                yield Broken(number, _reason(error))


class _Window:
    """A position in a stream, with as much text buffered as the value there needs."""

    def __init__(self, stream: TextIO, decoder: json.JSONDecoder) -> None:
        self.stream, self.decoder = stream, decoder
        self.text = ""
        self.position = 0
        self.line = 1
        self.column = 0
        self.abandoned = False

    def _extend(self) -> bool:
        rest = self.text[self.position :]
        more = self.stream.read(max(_CHUNK, len(rest))) if len(rest) <= RECORD_LIMIT else ""
        if more:
            self.text, self.position = rest + more, 0
        return bool(more)

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        line_end = self.text.rfind("\n", self.position, position)
        self.column = self.column + position - self.position if line_end < 0 else position - line_end - 1
        self.position = position

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end."""
        while True:
            self.move_to(_SPACE.match(self.text, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.text) or not self._extend():
                return self.text[self.position : self.position + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self.move_to(self.position + found)
        return found

    def value(self) -> Record | Broken:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
            except _BAD_JSON as error:
                if isinstance(error, json.JSONDecodeError) and self._extend():
                    continue
                return self._pass_over(error)
            if end < len(self.text) or not self._extend():  # a number may go on in the next chunk
                damaged = is_damaged(self.text[self.position : end])
                record = Broken(self.line, "not valid UTF-8") if damaged else Record(self.line, value)
                self.move_to(end)
                return record

    def _pass_over(self, error: Exception) -> Broken:
        """Go on at the next line that opens an object and is indented no further than the broken value."""
        following = re.compile(rf"\n[ \t]{{0,{min(self.column, 64)}}}\{{").search(self.text, self.position)
        end = following.start() if following else len(self.text)
        self.move_to(min(getattr(error, "pos", self.position), end))
        broken = Broken(self.line, _reason(error) + ("" if following else "; the rest of the file was not read"))
        self.move_to(end)
        self.abandoned = following is None
        return broken


def _from_values(window: _Window) -> Iterator[Record | Broken]:
    in_array = False
    while not window.abandoned and window.peek():
        if window.skip("]" if in_array else "["):
            in_array = not in_array
        else:
            yield window.value()
            window.skip(",")
    if in_array and not window.abandoned:
        yield Broken(window.line, "the array is not closed; the file may be cut short")
