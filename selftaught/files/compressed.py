"""Files in gzip, zstd, xz or bzip2, known by their content. fsspec goes by the name, which may be wrong."""

import gzip
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from selftaught.errors import explained

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
_OPENINGS = re.compile(
    rb"(?P<gzip>\x1f\x8b)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # pzstd begins with a frame that is to be skipped
    rb"|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
)
_LONGEST_WINDOW = 31
"""That of `zstd --long=31`, as a power of two. A frame takes only as much memory as its own window."""


def plain_name(name: str) -> str:
    """Without the suffix of its compression."""
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def _decompressing(kind: str, stored: BinaryIO) -> tuple[Any, type[Exception]]:
    """The stream, and what it raises on damage."""
    import bz2
    import lzma

    if kind == "gzip":
        return gzip.GzipFile(fileobj=stored), zlib.error
    if kind == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _LONGEST_WINDOW}
        return zstd.ZstdFile(stored, options=options), zstd.ZstdError
    stream: Any = lzma.LZMAFile(stored) if kind == "xz" else bz2.BZ2File(stored)  # noqa: SIM115
    # Both would take a damaged second stream for the end of the file, and have no public way to refuse it.
    stream._buffer.raw._trailing_error = ()
    return stream, lzma.LZMAError


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Stream a file's content. One that is damaged or cut short raises a `UserError` where that is reached."""
    with explained(f"Cannot read {path}"), path.open("rb") as stored:
        if (opening := _OPENINGS.match(stored.peek(10))) is None:
            yield stored
            return
        stream, damage = _decompressing(kind := str(opening.lastgroup), stored)
        remedy = "Restore it or remove it."
        with explained(f"{path} is a damaged {kind} file", EOFError, OSError, damage, remedy=remedy), stream:
            yield stream


def is_stored_plain(stream: BinaryIO) -> bool:
    """Whether a stream of `open_bytes` is the file itself."""
    return hasattr(stream, "raw")


@contextmanager
def open_on_disk(path: Path) -> Iterator[BinaryIO]:
    """For the formats that are not read from start to end. A compressed file is unpacked into a temporary one."""
    with open_bytes(path) as stream:
        if is_stored_plain(stream):
            yield stream
            return
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(stream, unpacked)
            unpacked.seek(0)
            yield unpacked
