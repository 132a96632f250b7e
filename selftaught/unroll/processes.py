"""Running a command under limits, and the lock that keeps all other work of ours away from a timing."""

import fcntl
import logging
import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from selftaught.errors import UserError

OUTPUT_LIMIT = 256 * 2**20
# Not the temporary directory: schedulers give each job its own, and the lock is for the whole host.
_LOCK = "/tmp/selftaught-timing"
_PATIENCE = 30.0
log = logging.getLogger(__name__)


class Ran(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes
    seconds: float
    failure: str | None
    """Completes "It ...", for a command that did not end by itself."""


def run(
    command: Sequence[str | Path], cwd: Path, seconds: float, stdin: Path | None = None, executable: Path | None = None
) -> Ran:
    """Whatever the command starts ends with it."""
    started: list[subprocess.Popen] = []

    def kill() -> None:
        for process in started:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    # A wait with a time-out would poll, which blurs the time.
    watchdog = threading.Timer(seconds + 0.1, kill)
    with ExitStack() as stack:
        watchdog.start()
        stack.callback(watchdog.cancel)
        given = stack.enter_context(open(stdin or os.devnull, "rb"))
        began = time.perf_counter()
        try:
            # Ctrl-C is for the trainer, and must not be stored as a crash.
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, -1, executable, given, pipe, pipe, cwd=cwd, start_new_session=True)
        except OSError as error:
            hint = " Set TMPDIR to a folder from which programs may run." if executable else ""
            raise UserError(f"Cannot start {executable or command[0]}: {error.strerror}.{hint}") from error
        started.append(stack.enter_context(process))
        stack.callback(kill)
        stdout, stderr = _read(process, began + seconds)
        flooded = len(stdout) + len(stderr) > OUTPUT_LIMIT
        if flooded or time.perf_counter() > began + seconds:
            kill()
        status, took = process.wait(), time.perf_counter() - began
    failure = None
    if flooded:
        failure = f"printed more than {OUTPUT_LIMIT // 2**20} MiB"
    elif took > seconds:
        failure = f"did not end within {seconds:.3g} seconds"
    elif status < 0:
        failure = f"crashed ({signal.strsignal(-status)})"
    return Ran(status, stdout, stderr, took, failure)


def _read(process: subprocess.Popen, deadline: float) -> tuple[bytes, bytes]:
    outputs = bytearray(), bytearray()
    with selectors.DefaultSelector() as pipes:
        for pipe, output in zip((process.stdout, process.stderr), outputs, strict=True):
            assert pipe is not None
            pipes.register(pipe, selectors.EVENT_READ, output)
        while pipes.get_map() and sum(map(len, outputs)) <= OUTPUT_LIMIT and (now := time.perf_counter()) < deadline:
            for key, _ in pipes.select(min(deadline - now, 3600)):
                if chunk := os.read(key.fd, 2**16):
                    key.data.extend(chunk)
                else:
                    pipes.unregister(key.fileobj)
    return bytes(outputs[0]), bytes(outputs[1])


@contextmanager
def _locked(path: str, mode: int) -> Iterator[None]:
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        os.chmod(path, 0o644)  # other users need only read it
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            notice = threading.Timer(_PATIENCE, log.warning, ["Waiting for another selftaught, which holds %s.", path])
            notice.daemon = True
            notice.start()
            try:
                fcntl.flock(descriptor, mode)
            finally:
                notice.cancel()
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _in_turn(mode: int) -> Iterator[None]:
    """The queue's lock stops a stream of compilers from starving a timing."""
    with ExitStack() as held:
        with _locked(f"{_LOCK}.queue", fcntl.LOCK_EX):
            held.enter_context(_locked(f"{_LOCK}.lock", mode))
        yield


@contextmanager
def working() -> Iterator[None]:
    """For compilers, which may run beside each other."""
    with _in_turn(fcntl.LOCK_SH):
        yield


@contextmanager
def alone() -> Iterator[None]:
    """For programs, which start on one core while nothing else of ours compiles or runs on this host."""
    with _in_turn(fcntl.LOCK_EX):
        if not hasattr(os, "sched_setaffinity"):
            yield
            return
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {max(cores)})
        try:
            yield
        finally:
            os.sched_setaffinity(0, cores)
