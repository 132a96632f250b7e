"""Reading users' text files, however they were saved: byte-order marks, UTF-16 and UTF-32, CRLF, gzip."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from selftaught.errors import UserError

SMALL_FILE_LIMIT = 64 * 2**20
_SNIFFED_BYTES = 8192
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # begins like UTF-16's mark, so it comes first
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL = re.compile(r"[\x00-\x07\x0e-\x1a\x1c-\x1f]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_BINARY_SIGNATURES = (b"%PDF-",)  # formats whose first kilobytes can pass for text
_MARK_UNDECODABLE = "selftaught.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: ("\udcff", error.end))


class BinaryFileError(UserError):
    """The file holds something other than text."""


def is_damaged(text: str) -> bool:
    """Whether `text` holds bytes that `open_text` could not decode, or half of a surrogate pair."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def encoding_of(head: bytes) -> str | None:
    """The encoding of a file that begins with `head`, or None for a binary file."""
    head = head[:_SNIFFED_BYTES]
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    if encoding is None:
        # Unmarked UTF-16 shows in its ASCII characters, whose zero bytes all fall on one side.
        even, odd = head[0::2].count(0), head[1::2].count(0)
        lopsided = max(even, odd) > max(len(head) / 32, 8 * min(even, odd))
        encoding = ("utf-16-be" if even > odd else "utf-16-le") if lopsided else "utf-8"
    text = codecs.getincrementaldecoder(encoding)(_MARK_UNDECODABLE).decode(head)
    controls = len(_CONTROL.findall(text))
    binary = controls > max(2, len(text) / 50) or (controls > 0 and len(text) < 4 * controls + 8)
    return None if binary or head.startswith(_BINARY_SIGNATURES) else encoding


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Stream a file as text with `\\n` line ends. Undecodable bytes are kept as marks that `is_damaged` finds."""
    try:
        with path.open("rb") as stored:
            compressed = stored.peek(2)[:2] == b"\x1f\x8b"
            with gzip.GzipFile(fileobj=stored) if compressed else stored as raw:
                encoding = encoding_of(raw.read(_SNIFFED_BYTES))
                if encoding is None:
                    raise BinaryFileError(f"{path} is a binary file, not text.")
                raw.seek(0)
                yield io.TextIOWrapper(raw, encoding=encoding, errors=_MARK_UNDECODABLE)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a damaged gzip file ({error}). Restore it or remove it.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_text(path: Path) -> str:
    """The whole of a config, an index or another small file."""
    with open_text(path) as stream:
        text = stream.read(SMALL_FILE_LIMIT + 1)
    if len(text) > SMALL_FILE_LIMIT:
        raise UserError(f"{path} is too large: the limit is {SMALL_FILE_LIMIT:,} characters.")
    if damage := _SURROGATE.search(text):
        line = text.count("\n", 0, damage.start()) + 1
        raise UserError(f"{path}, line {line}: not valid UTF-8 or UTF-16. Save the file as UTF-8.")
    return text
