"""Whether two pieces of LaTeX mean the same, asked of math-verify in a process that may be lost.

A model can write 9^{9^{9^9}}, which math-verify's own alarm does not always end, and which can fill the memory.
"""

import atexit
import functools
import json
import logging
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from selftaught.errors import WorkerError

log = logging.getLogger(__name__)
CPU_SECONDS = 3.0
"""For one comparison. Unlike the clock's, they do not depend on what else the machine does."""

_lock = threading.Lock()
_workers: dict[int, subprocess.Popen[str]] = {}
"""By the id of the process that started it, since a fork must not share its pipes."""


@functools.lru_cache(maxsize=2**14)
def equivalent(reference: str, answer: str) -> bool:
    if reference == answer:
        return True
    with _lock:
        try:
            verdict = _ask(json.dumps([reference, answer, CPU_SECONDS]))
        except BaseException:  # or the next question would get this one's answer
            _close()
            raise
    if verdict == "lost":
        log.warning("math-verify did not finish comparing %.80s with %.80s, which counts as wrong.", answer, reference)
    return verdict == "same"


def _ask(question: str) -> str:
    if os.getpid() not in _workers:
        _workers[os.getpid()] = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("equivalence_worker.py")), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C lets the step finish
        )
    worker = _workers[os.getpid()]
    assert worker.stdin
    assert worker.stdout
    print(question, file=worker.stdin, flush=True)
    if not (verdict := worker.stdout.readline().strip()):
        raise WorkerError(f"The process that runs math-verify has ended, with status {worker.wait()}")
    return verdict


@atexit.register
def _close() -> None:
    if worker := _workers.pop(os.getpid(), None):
        worker.kill()
        worker.wait()
        for pipe in filter(None, (worker.stdin, worker.stdout)):
            with suppress(OSError):
                pipe.close()
