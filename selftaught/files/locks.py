"""A lock on a file that ends with its holder, and holds among hosts that share the file.

Within a host, the kernel's lock decides at once. Some cluster file systems keep that lock to one host or have none, so
the holder also writes its host and a rising count into the file. Another host's claim stands while its count rises.
"""

import errno
import fcntl
import os
import socket
import threading
import time
import uuid
import weakref
from contextlib import suppress
from itertools import count
from pathlib import Path

BEAT_SECONDS, STALE_SECONDS = 2.0, 30.0
_WIDTH = 400
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Lock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._end: weakref.finalize | None = None

    @property
    def held(self) -> bool:
        return self._end is not None and self._end.alive

    def acquire(self, seconds: float = 0.0) -> bool:
        """Wait that long for a live holder. The claim of one that died on another host takes half a minute to lapse."""
        deadline = time.monotonic() + seconds
        self.path.parent.mkdir(parents=True, exist_ok=True)
        while not self.held and not self._try():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.1)
        return True

    def release(self) -> None:
        if self._end is not None:
            self._end()

    def _try(self) -> bool:
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if self._take(descriptor):
                claim, released = f"{socket.gethostname()} {uuid.uuid4().hex}", threading.Event()
                _write(descriptor, f"{claim} 0")
                heart = threading.Thread(target=_beat, args=(descriptor, claim, released), daemon=True)
                heart.start()
                self._end = weakref.finalize(self, _stop, heart, released)
        finally:
            if not self.held:
                os.close(descriptor)
        return self.held

    def _take(self, descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            decided_for = socket.gethostname()
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            decided_for = None
        claim, deadline = self._read(), time.monotonic() + STALE_SECONDS
        if not claim or claim[0] == decided_for:
            return True
        while (now := self._read()) == claim and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
        return now in ([], claim)

    def _read(self) -> list[str]:
        """Opened anew each time, which makes a network file system check its cache."""
        return self.path.read_bytes()[:_WIDTH].decode(errors="replace").split()


def _beat(descriptor: int, claim: str, released: threading.Event) -> None:
    for beat in count(1):
        over = released.wait(BEAT_SECONDS)
        with suppress(OSError):
            _write(descriptor, "" if over else f"{claim} {beat}")
        if over:
            os.close(descriptor)
            return


def _stop(heart: threading.Thread, released: threading.Event) -> None:
    released.set()
    if heart is not threading.current_thread():
        heart.join()


def _write(descriptor: int, text: str) -> None:
    os.pwrite(descriptor, text.encode().ljust(_WIDTH), 0)
    os.fsync(descriptor)
