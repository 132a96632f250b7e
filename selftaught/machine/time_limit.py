"""A limit on how long a user's function may take, in this process and without SIGALRM, which math-verify owns.

In the main thread a signal raises in the function. A thread sends it, which ends a sleep or a read; a timer of
processor time sends it too, for a regular expression that keeps that thread from running. Elsewhere the function gets
a thread of its own, and is left behind. Native code that heeds neither ends the process, a minute later.
"""

import ctypes
import faulthandler
import logging
import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any, TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")
_TICK, _CLEAN_UP, _LAST_RESORT = 0.05, 1.0, 60.0
"""Seconds: between signals, for the function's own `finally`, and until the process ends."""


class OverdueError(Exception):
    def __init__(self, frames: list[tuple[FrameType, int]]) -> None:
        self.frames = frames
        """Where the function was, outermost first."""


class _Stop(BaseException):
    """Passes `except Exception`."""


class TimeLimit:
    """For one `run`. `title` says what is running, should the process have to end."""

    def __init__(self, seconds: float, title: Callable[[], str]) -> None:
        self._seconds, self._title = seconds, title
        self._deadline, self._guarded_at = math.inf, -math.inf
        self._frames: list[tuple[FrameType, int]] | None = None
        self._ended = threading.Event()

    def renew(self) -> None:
        """Start the time again, between two calls of the user's function."""
        if self._frames is not None:  # it has caught the exception
            raise _Stop
        now = time.monotonic()
        self._deadline = now + self._seconds
        if now - self._guarded_at > 1 and self._seconds < 1e8:
            self._guarded_at = now
            with suppress(OSError, ValueError):  # without a standard error
                faulthandler.dump_traceback_later(self._seconds + _LAST_RESORT, file=2, exit=True)

    def run(self, work: Callable[[], T]) -> T:
        """What `work` returns or raises, or an `OverdueError`."""
        self.renew()
        before = set(threading.enumerate())
        try:
            result = (self._here if threading.current_thread() is threading.main_thread() else self._apart)(work)
        except BaseException as error:
            if self._frames is None or isinstance(error, KeyboardInterrupt):
                raise
        finally:
            faulthandler.cancel_dump_traceback_later()
        if self._frames is not None:
            if any(not each.daemon for each in set(threading.enumerate()) - before):
                _limit_exit()
            raise OverdueError(self._frames)
        return result

    def _here(self, work: Callable[[], T]) -> T:
        tracer, handler = sys.gettrace(), signal.signal(signal.SIGVTALRM, self._interrupt)
        timer = signal.setitimer(signal.ITIMER_VIRTUAL, min(self._seconds, 1e8), _TICK)
        watcher = threading.Thread(target=self._watch, daemon=True)
        watcher.start()
        try:
            return _stoppable(work)
        finally:
            if self._frames is not None:
                sys.settrace(tracer)
            signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
            self._ended.set()
            watcher.join()
            # A signal may still be on its way, and by default it ends the process.
            signal.signal(signal.SIGVTALRM, handler or signal.SIG_IGN)

    def _watch(self) -> None:
        reported = False
        while not self._ended.wait(min(max(self._deadline - time.monotonic(), _TICK), 3600)):
            if (late := time.monotonic() - self._deadline) >= 0:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
            if late > _LAST_RESORT / 2 and not reported:
                reported = True
                log.error("%s is past its time and cannot be stopped, so the process will end unsaved.", self._title())

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if (late := time.monotonic() - self._deadline) < 0 or (frames := _frames_of_work(frame)) is None:
            return
        if self._frames is None:
            self._frames = frames
        elif late < _CLEAN_UP:
            return
        else:  # it catches everything, so its handler's first line raises as well
            sys.settrace(lambda *_: None)
            for each, _ in frames:
                each.f_trace = _stop
        raise _Stop

    def _apart(self, work: Callable[[], T]) -> T:
        outcome: Future[T] = Future()

        def target() -> None:
            try:
                outcome.set_result(_stoppable(work))
            except BaseException as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=target, daemon=True)
        thread.start()
        while not outcome.done():
            if (left := self._deadline - time.monotonic()) <= 0:
                self._frames = _frames_of_work(sys._current_frames().get(thread.ident or 0)) or []
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Stop))
                raise _Stop
            wait([outcome], min(left, 3600))
        return outcome.result()


def _limit_exit() -> None:
    """Python waits for a pool's threads as it exits, before any `atexit` function, and one of them may be hung."""
    watchdog = partial(faulthandler.dump_traceback_later, _LAST_RESORT, file=2, exit=True)
    getattr(threading, "_register_atexit", lambda _: None)(watchdog)


def _stoppable(work: Callable[[], T]) -> T:
    """Its frame marks where an exception may be raised, so that none falls into our own cleaning up."""
    return work()


def _frames_of_work(frame: FrameType | None) -> list[tuple[FrameType, int]] | None:
    frames: list[tuple[FrameType, int]] = []
    for each, line in traceback.walk_stack(frame) if frame else ():
        if each.f_code is _stoppable.__code__:
            return frames[::-1]
        frames.append((each, line))
    return None


def _stop(frame: FrameType, event: str, argument: Any) -> Any:
    if event == "line":
        raise _Stop
    return _stop
