"""The lock on a run directory, where the file system's own lock does not reach other hosts."""

import errno
import fcntl
import socket
from pathlib import Path

import pytest

from selftaught.files import locks
from selftaught.files.locks import Lock


@pytest.fixture(params=["per host", "none"])
def weak_flock(request, monkeypatch):
    """As on Lustre mounted with localflock, or with noflock."""

    def flock(descriptor, operation):
        if request.param == "none":
            raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.02)


def test_a_live_holder_on_another_host_is_respected_until_it_lets_go(weak_flock, monkeypatch):
    first = Lock(Path("lock"))
    assert first.acquire()
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    second = Lock(Path("lock"))
    assert not second.acquire()
    first.release()
    assert second.acquire()


def test_the_claim_of_a_dead_host_lapses(weak_flock, monkeypatch):
    monkeypatch.setattr(locks, "STALE_SECONDS", 0.2)
    Path("lock").write_text("gone 1234 56")
    lock = Lock(Path("lock"))
    assert lock.acquire()
    assert lock.path.read_text().split()[0] == socket.gethostname()


def test_a_stale_claim_of_this_host_is_no_obstacle(monkeypatch):
    monkeypatch.setattr(locks.time, "sleep", lambda seconds: pytest.fail("It waited."))
    Path("lock").write_text(f"{socket.gethostname()} 1234 56")
    lock = Lock(Path("lock"))
    assert lock.acquire()
    assert not Lock(lock.path).acquire()
