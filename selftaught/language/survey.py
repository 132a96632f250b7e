"""What a file holds, learned by reading it once: its shards, its pieces' sizes and keys, and its broken lines.

A survey does not depend on the tokenizer, so data is held out before a tokenizer is trained. It is cached beside the
file's size and times, so an unchanged file is not read again.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from selftaught.errors import explained
from selftaught.files.records import Broken
from selftaught.files.storage import replacing
from selftaught.files.text import BinaryFileError
from selftaught.language.documents import Piece, file_format, read_pieces

SHARD_CHARACTERS = 2**21
NAMED_LINES = 1000
"""Broken lines of one file that are named; the rest are counted."""

PIECE = np.dtype([("key", "<u8"), ("bytes", "<u4"), ("first", "?")])
"""`key` is a hash of the document's first piece, so copies of a document share it."""


@dataclass(frozen=True)
class Shard:
    """Consecutive pieces of one file: the unit of tokenising. `digest` names its text."""

    digest: str
    bytes: int
    count: int
    table: Path
    offset: int

    def pieces(self) -> np.ndarray:
        return np.fromfile(self.table, PIECE, self.count, offset=self.offset * PIECE.itemsize)


@dataclass(frozen=True)
class Survey:
    path: Path
    shards: list[Shard]
    notes: list[str]


def digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def group_shards(pieces: Iterable[Piece], characters: int | None = None) -> Iterator[list[Piece]]:
    shard, size = [], 0
    for piece in pieces:
        shard.append(piece)
        size += len(piece.text)
        if size >= (characters or SHARD_CHARACTERS):
            yield shard
            shard, size = [], 0
    if shard:
        yield shard


def shard_digest(pieces: list[Piece]) -> str:
    running = hashlib.blake2b(digest_size=16)
    for text, first, last, *_ in pieces:
        running.update(f"{len(text)}:{first:d}{last:d}{text}".encode())
    return running.hexdigest()


def _entry(path: Path, cache: Path) -> Path:
    name = digest(os.fspath(path))
    return cache / "surveys" / name[:2] / name


def _signature(path: Path) -> list[int]:
    with explained(f"Cannot read {path}"):
        status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def cached_survey(path: Path, cache: Path) -> Survey | None:
    """An entry is the table of pieces, then a JSON summary, then the summary's position in eight bytes."""
    entry = _entry(path, cache)
    try:
        with entry.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            file.seek(int.from_bytes(file.read(), "little"))
            summary = json.loads(file.read()[:-8])
    except (OSError, ValueError, OverflowError):
        return None
    if summary["signature"] != _signature(path):
        return None
    return _from_summary(path, entry, summary)


def _from_summary(path: Path, entry: Path, summary: dict) -> Survey:
    shards = [Shard(name, size, count, entry, offset) for name, size, count, offset in summary["shards"]]
    return Survey(path, shards, summary["notes"])


def survey(path: Path, cache: Path, advance: Callable[[int], None]) -> Survey:
    """Read the file and cache what it holds. `advance` hears of each shard's size."""
    entry = _entry(path, cache)
    notes: list[str] = []
    shards: list[tuple[str, int, int, int]] = []
    summary = {"signature": _signature(path), "shards": shards, "notes": notes}
    unit = "row" if file_format(path) == "parquet" else "line"
    broken_lines = key = 0

    def report(broken: Broken) -> None:
        nonlocal broken_lines
        broken_lines += 1
        if broken_lines <= NAMED_LINES:
            notes.append(f"{path}, {unit} {broken.line}: skipped, {broken.reason}")

    with replacing(entry, durable=False) as temporary, temporary.open("wb") as file:
        try:
            for pieces in group_shards(read_pieces(path, report, notes.append)):
                rows = []
                for piece in pieces:
                    encoded = piece.text.encode()
                    if piece.first:
                        key = int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest(), "little")
                    rows.append((key, len(encoded), piece.first))
                size = sum(length for _, length, _ in rows)
                shards.append((shard_digest(pieces), size, len(rows), file.tell() // PIECE.itemsize))
                file.write(np.array(rows, PIECE).tobytes())
                advance(size)
        except BinaryFileError:
            notes.append(f"{path}: skipped, a binary file")
        if broken_lines > NAMED_LINES:
            notes.append(f"{path}: skipped {broken_lines - NAMED_LINES:,} more broken {unit}s")
        position = file.tell()
        file.write(json.dumps(summary).encode() + position.to_bytes(8, "little"))
    return _from_summary(path, entry, summary)
