"""A file of the cache: binary tables, then a JSON summary, then the summary's position in eight bytes.

The tables have a row for each document, so they are mapped, and sorted where they lie, to keep memory flat.
"""

import hashlib
import json
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from selftaught.files.storage import replacing

_ABANDONED_SECONDS = 24 * 3600


def digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


@cache
def sweep(folder: Path) -> None:
    """Remove what killed processes were writing there, which may be as large as a file of the corpus."""
    for path in folder.glob(".*.partial"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


@contextmanager
def new_entry(path: Path, summary: dict[str, Any], durable: bool = True) -> Iterator[IO[bytes]]:
    """Yield the file for the tables. `summary` is stored as it stands at the end."""
    sweep(path.parent)
    with replacing(path, durable=durable) as temporary, temporary.open("w+b") as file:
        yield file
        position = file.seek(0, os.SEEK_END)
        file.write(json.dumps(summary).encode() + position.to_bytes(8, "little"))


def summary_of(path: Path) -> dict[str, Any] | None:
    """None if the entry is missing or cut short."""
    try:
        with path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            file.seek(int.from_bytes(file.read(), "little"))
            return json.loads(file.read()[:-8]) if file.peek(1)[:1] == b"{" else None
    except (OSError, ValueError, OverflowError):
        return None


def mapped(source: Path | IO[bytes], dtype: Any, count: int, offset: int = 0) -> np.ndarray:
    """Rows of a file, without reading them. Those of an open file can be written."""
    if not count:
        return np.empty(0, dtype)
    if isinstance(source, Path):
        with source.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype, count, offset)
    source.flush()
    return np.frombuffer(mmap.mmap(source.fileno(), 0), dtype, count, offset)
