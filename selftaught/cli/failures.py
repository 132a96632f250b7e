"""One message for what the machine refuses, wherever that happens: memory, or a write that no `writing` surrounds."""

import errno
import io
import os
import re
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from selftaught.errors import WorkerError, WriteError
from selftaught.files.storage import refusal_behind

_NO_MEMORY = re.compile(
    r"^\S*MemoryError\b|^ValueError: (array is too big|Maximum allowed)"
    r"|^\S*(Runtime|Accelerator|OS)Error: .*(can't allocate memory|not enough memory|Cannot allocate memory|bad_alloc"
    r"|out of memory|ALLOC_FAILED|Storage size calculation overflowed)"
)
_SIZE = re.compile(r"(?:allocate|mmap) ([\d.]+ (?:bytes|[KMGTPE]i?B))")
_SIZE_SETTING = re.compile(
    r"(?:.*[._])?(?:(?:mini)?batch_size|context|width|layers|hidden|channels|vocab_size|num_envs|rollout_(?:size|steps)"
    r"|tokens|samples|examples|episodes|capacity|rank|workers|tasks_per_step|beam)"
)
_LOST_RANK = re.compile(r"Connection (closed|reset) by peer|remote process exited")
_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_OF_THE_PATH = (errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG)
_PATH_NAMES = ("filename", "path")

sizes: dict[str, Any] = {}
"""The running command's settings that decide how much memory it takes."""


def note_sizes(settings: Mapping[str, Any]) -> None:
    sizes.clear()
    for key, value in settings.items():
        if _SIZE_SETTING.fullmatch(key) and value and type(value) in (int, list, tuple):
            sizes[key.replace(".init_args", "")] = value if isinstance(value, int) else list(value)


def lacks_memory(error: BaseException) -> bool:
    return _memory_line(error) is not None


def lost_a_rank(error: BaseException) -> bool:
    return (
        isinstance(error, RuntimeError) and not isinstance(error, WorkerError) and bool(_LOST_RANK.search(str(error)))
    )


def explain(error: BaseException) -> str | None:
    """None for any other error, which is a bug, and keeps its traceback."""
    for each in _chain(error):
        if line := _memory_line(each):
            return _about_memory(line, each)
        refusal = refusal_behind(each)
        if refusal and refusal.errno in _OF_THE_DISK:
            return str(WriteError(refusal.errno, os.strerror(refusal.errno), refusal.filename or _file_in(each)))
        if refusal and refusal.errno in _OF_THE_PATH and refusal.filename and not _place_in_users_code(each):
            return f"Cannot use {refusal.filename}: {refusal.strerror}."
    if isinstance(error, ValueError) and str(error).startswith(" `val_check_interval`"):  # as late as the first epoch
        return str(error).strip()
    return None


def _chain(error: BaseException) -> Iterator[BaseException]:
    """With the errors that a library was handling when it failed again. A user's handler may have a bug of its own."""
    seen: list[BaseException] = []
    each: BaseException | None = error
    while each is not None and each not in seen:
        seen.append(each)
        yield each
        each = each.__cause__ or (None if _place_in_users_code(each) else each.__context__)


def _memory_line(error: BaseException) -> str | None:
    """An error from a worker process has its traceback as its text, and so ends with the line that matters."""
    text, kind = str(error).strip(), "MemoryError" if isinstance(error, MemoryError) else type(error).__name__
    if isinstance(error, OSError):
        return f"OSError: {text}" if error.errno == errno.ENOMEM else None
    lines = [f"{kind}: {text}", *text.splitlines()[-1:] * ("Traceback" in text)]
    return next(filter(_NO_MEMORY.search, lines), None)


def _about_memory(line: str, error: BaseException) -> str:
    device = "the GPU's " if re.search("CUDA|CUBLAS|MPS|HIP", line) else ""
    what = "An allocation failed"
    if size := _SIZE.search(line):
        number, unit = size[1].split()
        asked = f"{float(number) / 2**30:,.1f} GiB" if unit == "bytes" and float(number) >= 2**30 else size[1]
        what = f"An allocation of {asked} failed"
    place = f" at {place}" if (place := _place_in_users_code(error)) else ""
    lower = ", ".join(f"{key} ({value})" for key, value in sizes.items())
    remedy = f"Lower one of {lower}" if lower else "Give it less to do at once"
    return f"Out of {device}memory. {what}{place}. {remedy}, or give the job more memory."


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def _place_in_users_code(error: BaseException) -> str:
    """The line that raised it or called the library that did, unless that line is ours."""
    libraries = sysconfig.get_path("stdlib"), "<"
    for frame, line in _frames(error):
        if frame.f_globals.get("__name__", "").partition(".")[0] == "selftaught":
            break
        if not ((name := frame.f_code.co_filename).startswith(libraries) or "-packages" in name):
            return f"{name}, line {line}"
    return ""


def _file_in(error: BaseException) -> str:
    """A write to an open file fails without its name, which the calls that led there still hold."""
    held = [pair for frame, _ in _frames(error) for pair in frame.f_locals.items()]
    # Lightning's name for a checkpoint comes first, since it writes to a temporary file.
    paths = [value for name, value in held if name == "filepath"]
    paths += [
        getattr(value, "name", None) if isinstance(value, io.IOBase) else name in _PATH_NAMES and value
        for name, value in held
    ]
    return next((os.fsdecode(each) for each in paths if isinstance(each, str | bytes | os.PathLike)), "a file")
