"""Writing a result to a path that the user named, where a file of theirs may already be."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from selftaught.errors import UserError
from selftaught.files.aside import set_aside
from selftaught.files.storage import cache_root, replacing

log = logging.getLogger(__name__)


@contextmanager
def output(path: Path) -> Iterator[Path]:
    """As `replacing`, but only our own earlier output is replaced. Any other file, or an edited one, is set aside.

    The cache remembers what was written where. Without it, our own files are set aside too, and nothing is lost.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{path} is not a plain file, so it cannot take the output. Choose another.")
    path = Path(os.path.realpath(path)) if os.path.islink(path) else path
    note = cache_root() / "written" / hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()
    with replacing(path) as temporary:
        yield temporary
        written = _digest(temporary)
        if path.is_file() and path.stat().st_size and not _is_noted(path, note):
            log.warning("%s was not selftaught's own output, so it is kept as %s.", path, set_aside(path))
    with suppress(OSError), replacing(note, durable=False) as temporary:
        temporary.write_bytes(written)


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _is_noted(path: Path, note: Path) -> bool:
    with suppress(OSError):
        return note.read_bytes() == _digest(path)
    return False
