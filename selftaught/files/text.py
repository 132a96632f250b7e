"""Reading users' text files, however they were saved: byte-order marks, UTF-16 and UTF-32, code pages, CRLF, packed."""

import codecs
import io
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TextIO

import chardet

from selftaught.errors import UserError
from selftaught.files.compressed import is_stored_plain, open_bytes

SMALL_FILE_LIMIT = 64 * 2**20
_HEAD_BYTES, _EXCERPT_BYTES, _EXCERPTS = 8192, 128, 128
_SCAN_BYTES, _PACKED_SCANS = 2**16, 64
"""Unpacking is slow, so only so many stretches of a compressed file are searched for bytes beyond ASCII."""
_TERMINAL_CODES = bytes.maketrans(b"\b\x1b", b"  ")  # which chardet would take for signs of a binary file
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_MARK_UNDECODABLE = "selftaught.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: ("\udcff", error.end))

Notice = Callable[[str], None]
log = logging.getLogger(__name__)


class BinaryFileError(UserError):
    """The file holds something other than text."""


def is_damaged(text: str) -> bool:
    """Whether `text` holds bytes that `open_text` could not decode, or half of a surrogate pair."""
    try:
        return not text.isascii() and not text.encode()  # which is several times as fast as a search
    except UnicodeEncodeError:
        return True


def encoding_of(raw: BinaryIO, scans: int | None = None) -> str | None:
    """chardet's name for the encoding of a stream that stands at its start, or None if it is binary.

    One damaged byte makes chardet rule Unicode out. So it sees a byte-order mark alone, and its code pages count only
    where the bytes beyond ASCII, however late they come, are almost never UTF-8 and lie in more than one place.
    """
    head = raw.read(_HEAD_BYTES)
    raw.seek(0)
    stretches = (each for each in islice(iter(partial(raw.read, _SCAN_BYTES), b""), scans) if not each.isascii())
    blocks = (each[at : at + _EXCERPT_BYTES] for each in stretches for at in range(0, len(each), _EXCERPT_BYTES))
    excerpts = b"".join(islice((block for block in blocks if not block.isascii()), _EXCERPTS))
    text = excerpts.decode(errors="surrogateescape")
    legacy = len(re.findall("[\udc80-\udcfd]+", text)) > 1 + 20 * len(re.findall("[^\0-\x7f\udc80-\udcff]", text))
    sample = head[:4] if head.startswith(_WIDE_MARKS) else excerpts if legacy else head
    era = chardet.EncodingEra.MODERN_WEB  # the older code pages would outbid Windows-1252 on curly quotes
    name = chardet.detect(sample.translate(_TERMINAL_CODES), encoding_era=era, prefer_superset=True)["encoding"]
    return name if name is None or legacy or name.upper().startswith(("UTF-16", "UTF-32")) else "utf-8-sig"


@contextmanager
def open_text(path: Path, notice: Notice = log.warning) -> Iterator[TextIO]:
    """Stream a file as text with `\\n` line ends. Undecodable bytes are kept as marks that `is_damaged` finds.

    `notice` hears of an encoding that was guessed.
    """
    with open_bytes(path) as raw:
        if (encoding := encoding_of(raw, None if is_stored_plain(raw) else _PACKED_SCANS)) is None:
            raise BinaryFileError(f"{path} is a binary file, not text.")
        if encoding.lower() not in ("utf-8-sig", "utf-16", "utf-32"):
            notice(f"{path}: not UTF-8, so read as {encoding}; if that is wrong, save it as UTF-8")
        raw.seek(0)
        yield io.TextIOWrapper(raw, encoding=encoding, errors=_MARK_UNDECODABLE)


def read_text(path: Path, notice: Notice = log.warning) -> str:
    """The whole of a config, an index or another small file."""
    with open_text(path, notice) as stream:
        text = stream.read(SMALL_FILE_LIMIT + 1)
    if len(text) > SMALL_FILE_LIMIT:
        raise UserError(f"{path} is too large: the limit is {SMALL_FILE_LIMIT:,} characters.")
    if damage := _SURROGATE.search(text):
        line = text.count("\n", 0, damage.start()) + 1
        raise UserError(f"{path}, line {line}: not valid UTF-8 or UTF-16. Save the file as UTF-8.")
    return text
