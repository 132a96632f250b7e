"""Streams one file of a library as pieces of documents, so that no file has to fit in memory.

A text file is one document; in JSON and parquet files each record is one. Unlike the original, a line that is not valid
JSON is reported and never becomes text, and it does not cost the file its other lines.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from selftaught.files.records import Broken, Record, read_parquet, read_records
from selftaught.files.text import Notice, is_damaged, open_text

PIECE_CHARACTERS = 2**16
_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet"}

Report = Callable[[Broken], None]


class Piece(NamedTuple):
    """A document, or a stretch of a long one that ends at a line end where there is one."""

    text: str
    first: bool
    last: bool
    topic: str | None = None
    """Where the record names one."""
    split: str | None = None
    """Where the record names one: train, validation or test."""


@dataclass(frozen=True)
class Fields:
    """Where each record has its text and its topic."""

    text: str | None = None
    topic: str | None = None
    optional: bool = False
    """Whether a file that lacks `text` is read by the usual rules, as a target or an evaluation corpus is."""


USUAL_FIELDS = Fields()


def file_format(path: Path) -> str:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix, "text")


def read_pieces(
    path: Path,
    report: Report = lambda broken: None,
    notice: Notice = lambda note: None,
    fields: Fields = USUAL_FIELDS,
) -> Iterator[Piece]:
    if file_format(path) == "text":
        yield from _pieces(_text_blocks(path, report, notice))
        return
    for record in read_parquet(path) if file_format(path) == "parquet" else read_records(path, notice):
        text = record if isinstance(record, Broken) else _record_text(record)
        if isinstance(text, Broken):
            report(text)
        else:
            yield from _pieces(_blocks(text))


def _record_text(record: Record) -> str | Broken:
    text = _text_of(record.value)
    if text is None:
        reason = (
            "no text at the top of this record (expected `text`, `content`, `instruction` and `output`, or `messages`)"
        )
        return Broken(record.line, reason)
    return Broken(record.line, "half of a surrogate pair") if is_damaged(text) else text


def _text_of(value: Any) -> str | None:
    if not isinstance(value, dict):
        return value if isinstance(value, str) else None
    bodies = [value[key] for key in ("text", "content") if isinstance(value.get(key), str)]
    if body := next(filter(None, bodies), None):
        return body
    parts = [value.get("instruction"), value.get("input") or "", value.get("output")]
    if isinstance(messages := value.get("messages"), list) and messages:
        parts = [message.get("content") if isinstance(message, dict) else None for message in messages]
    if all(isinstance(part, str) for part in parts):
        return "\n".join(parts)  # type: ignore[arg-type]
    if "text" in value or "content" in value:
        return "" if bodies else None  # what remains is metadata
    joined = " ".join(each for each in value.values() if isinstance(each, str))
    # Where most of the text lies deeper, these strings are metadata too.
    return joined if joined and 2 * len(joined) >= _characters(value) else None


def _characters(value: Any) -> int:
    total, pending = 0, [value]
    while pending:
        if isinstance(value := pending.pop(), str):
            total += len(value)
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    return total


def _blocks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = text.find("\n", start + PIECE_CHARACTERS, start + 2 * PIECE_CHARACTERS) + 1
        end = end or start + 2 * PIECE_CHARACTERS
        yield text[start:end]
        start = end


def _text_blocks(path: Path, report: Report, notice: Notice) -> Iterator[str]:
    line = 1
    with open_text(path, notice) as stream:
        while block := stream.read(PIECE_CHARACTERS) + stream.readline(PIECE_CHARACTERS):
            yield "".join(_sound_lines(block, line, report)) if _unsound(block) else block
            line += block.count("\n")


def _unsound(text: str) -> bool:
    return "\0" in text or is_damaged(text)


def _sound_lines(block: str, first_line: int, report: Report) -> Iterator[str]:
    lines = block.split("\n")
    for offset, line in enumerate(lines):
        if _unsound(line):
            report(Broken(first_line + offset, "not valid UTF-8 text"))
        else:
            yield line + "\n" * (offset + 1 < len(lines))


def _pieces(blocks: Iterable[str]) -> Iterator[Piece]:
    """One document's blocks, with its ends marked. A blank document has none."""
    held, first = "", True
    for block in blocks:
        if held and block:
            yield Piece(held, first, False)
            first = False
        if block and (held or not block.isspace()):
            held = block
    if held:
        yield Piece(held, first, True)
