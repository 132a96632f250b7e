"""Runs several `selftaught` commands at a time, each in a process of its own that starts with its imports done."""

import atexit
import gc
import multiprocessing
import os
import runpy
import signal
import sys
import threading
import time
from collections.abc import Generator, Iterable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from selftaught.cli import imports

_STOPS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}


class Command(NamedTuple):
    arguments: list[str]
    log: Path
    """All that it prints is added to this file."""
    out: Path | None = None
    """Takes its standard output instead."""


Job = Generator[Command, str | None, None]
"""Yields one command after another, and is sent why each has failed, or None."""


class Stopped(SystemExit):
    """A signal came, and every process has ended."""


def preload() -> None:
    """Nothing here computes or touches an accelerator, which a fork could not inherit."""
    os.environ["OMP_NUM_THREADS"] = "1"  # for NumPy; torch follows each run's `threads`
    imports.load_commands()


def run_all(jobs: Iterable[Job], at_once: int) -> None:
    """A signal is passed on, so that each run saves. No other command starts after it."""
    pending = iter(jobs)
    running: dict[int, tuple[Any, Job, Command, int]] = {}
    received: list[int] = []

    def pass_on(number: int, frame: FrameType | None = None) -> None:
        received.append(number)
        for process, *_ in list(running.values()):
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def advance(job: Job, failure: str | None) -> None:
        with suppress(StopIteration):
            command = job.send(failure)
            command.log.parent.mkdir(parents=True, exist_ok=True)
            with command.log.open("ab") as file:
                offset = file.tell()
            context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
            process = context.Process(target=_become, args=(command, os.getpid()))
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # until both sides are ready for one
            try:
                if not received:
                    process.start()
                    running[process.sentinel] = process, job, command, offset
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    handlers = {number: signal.signal(number, pass_on) for number in _STOPS}
    try:
        while True:
            while not received and len(running) < at_once and (job := next(pending, None)):
                advance(job, None)
            if not running:
                break
            wait(list(running), timeout=0.5)  # a worker that outlives its run keeps the sentinel open
            for sentinel in [key for key, (process, *_) in running.items() if not process.is_alive()]:
                process, job, command, offset = running.pop(sentinel)
                if not received:
                    advance(job, _failure(process.exitcode, command.log, offset))
    finally:
        for process, *_ in running.values():
            process.terminate()
            process.join()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        raise Stopped(128 + received[0])


def _failure(status: int, log: Path, offset: int) -> str | None:
    if status <= 0:
        return f"Killed by signal {-status} ({signal.strsignal(-status)})." if status else None
    with log.open("rb") as file:
        file.seek(max(offset, log.stat().st_size - 2**16))
        said = "\n" + file.read().decode(errors="replace").strip()
    _, ours, message = said.rpartition("\nselftaught: ")
    return message if ours else said.rpartition("\n")[2] or f"It ended with status {status}."


def _become(command: Command, parent: int) -> None:
    gc.freeze()  # or a collection would walk, and so copy, all that was imported
    atexit._clear()
    for stream, path in ((1, command.out or command.log), (2, command.log)):
        with path.open("ab") as file:
            os.dup2(file.fileno(), stream)
    sys.stdout, sys.stderr = (open(each, "w", 1, "utf-8", "backslashreplace", closefd=False) for each in (1, 2))  # noqa: SIM115
    threading.Thread(target=_stop_without, args=[parent], daemon=True).start()
    for number in _STOPS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    sys.argv[1:] = command.arguments
    try:
        runpy.run_module("selftaught", run_name="__main__", alter_sys=True)  # Lightning starts other ranks likewise
    finally:
        atexit._run_exitfuncs()  # multiprocessing skips them, and trackers flush there


def _stop_without(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
