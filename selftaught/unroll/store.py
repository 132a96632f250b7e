"""Results that outlive a run, in SQLite.

Each host has a database of its own in the store's folder. Times hold for one host only, and SQLite's locks then never
have to cross a network. The journal is the plain one, since a write-ahead log needs memory that such file systems lack.
"""

import hashlib
import json
import os
import platform
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from selftaught.errors import UserError, explained
from selftaught.files.storage import cache_root
from selftaught.machine.hardware import cpu_info

FORMAT_VERSION = 1
_TABLE = "CREATE TABLE IF NOT EXISTS results (kind TEXT, key TEXT, program TEXT, value TEXT, PRIMARY KEY (kind, key))"


def digest_of(*parts: Any) -> str:
    """Of JSON values, bytes, and the contents of paths."""

    def hashed(part: bytes | Path) -> str:
        if isinstance(part, bytes):
            return hashlib.sha256(part).hexdigest()
        with part.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return hashlib.sha256(json.dumps(parts, default=hashed).encode()).hexdigest()


@cache
def host() -> str:
    processor = re.search(r"^(?:model name|CPU part)\s*: (.*)", cpu_info(), re.MULTILINE)
    return f"{platform.node()} {platform.machine()} {processor[1] if processor else platform.processor()}"


class Store:
    def __init__(self, folder: str | None) -> None:
        chosen = Path(os.path.expanduser(folder)) if folder else cache_root() / "measurements"
        self.path = chosen.absolute() / (re.sub(r"[^\w.-]", "_", platform.node() or "host") + ".sqlite")
        with self._open() as database:
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
                raise UserError(
                    f"{self.path} has format {version}, and this selftaught reads up to {FORMAT_VERSION}. Upgrade it."
                )
            if not version:
                database.execute(_TABLE)
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        what = f"Cannot use the measurement store {self.path}"
        with explained(what, sqlite3.DatabaseError, OSError, remedy="Set store to another folder."):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=120, isolation_level=None)) as database:
                yield database

    def _find(self, kind: str, key: str) -> tuple[str] | None:
        with self._open() as database:
            return database.execute("SELECT value FROM results WHERE kind = ? AND key = ?", (kind, key)).fetchone()

    def knows(self, kind: str, key: str) -> bool:
        return self._find(kind, key) is not None

    def remember(self, kind: str, key: str, program: str, work: Callable[[], Any]) -> Any:
        """The stored result, or that of `work`, as JSON gives it back. Of two that race, both get the first."""
        while (row := self._find(kind, key)) is None:
            values = kind, key, program.encode(errors="replace").decode(), json.dumps(work())
            with self._open() as database:
                database.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?)", values)
        return json.loads(row[0])
