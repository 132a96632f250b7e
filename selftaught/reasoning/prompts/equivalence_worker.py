"""The script behind `equivalence`. It imports math-verify once, and forks again whenever a comparison is fatal."""

import json
import logging
import os
import resource
import signal
import sys
from contextlib import suppress

_MEMORY = 4 * 2**30


def _compare(reference: str, answer: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    gold, given = (
        parse(f"\\boxed{{{text}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)
        for text in (reference, answer)
    )
    return bool(verify(gold, given, timeout_seconds=None))


def _serve(out: int) -> None:
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    for line in sys.stdin:
        reference, answer, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
        same = _compare(reference, answer)
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(out, b"same\n" if same else b"different\n")


def _main() -> None:
    sys.path[:] = sys.argv[1:]
    # A scheduler signals every process of a job, and the step must still be scored. The closed pipe ends this one.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    out = os.dup(1)
    os.dup2(2, 1)
    logging.disable()
    _compare(r"\frac{x}{2} + \sqrt{2}", "0.5 x")  # which loads the parser, outside any limit
    while True:
        if not (child := os.fork()):
            try:
                _serve(out)
                os._exit(0)
            finally:
                os._exit(1)
        if not os.waitpid(child, 0)[1]:
            return
        os.write(out, b"lost\n")


if __name__ == "__main__":
    _main()
