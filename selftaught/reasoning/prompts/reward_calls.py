"""One reward function at work: its calls under a time limit, its results as numbers, and whom to blame."""

import asyncio
import inspect
import itertools
import logging
import math
import re
import threading
import time
import traceback
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy as np

from selftaught.errors import InterruptionError, listed
from selftaught.files import functions
from selftaught.machine.time_limit import OverdueError, TimeLimit
from selftaught.reasoning.prompts.signatures import Answer, signature_of

log = logging.getLogger(__name__)
_SHOWN = 300
_loops: dict[threading.Thread, asyncio.AbstractEventLoop] = {}
"""The one event loop, which lasts because clients bind themselves to it."""


def metric_name(name: object) -> str:
    return re.sub(r"[^\w.@-]+", "_", str(name)).strip("_.") or "reward"


def about(answers: Sequence[Answer]) -> str:
    """The lines of a message that show the first answer's prompt, and the answer itself if it is the only one."""
    prompt = answers[0].prompt.prompt
    text = prompt if isinstance(prompt, str) else "\n".join(f"{each['role']}: {each['content']}" for each in prompt)
    answer = f"\n  answer: {_shortened(answers[0].text)}" * (len(answers) == 1)
    return f"\n  prompt {answers[0].prompt.id}: {_shortened(text)}{answer}"


def _shortened(text: str) -> str:
    short = text if len(text) <= 2 * _SHOWN else f"{text[:_SHOWN]} [...] {text[-_SHOWN:]}"
    return short.replace("\n", "\n    ")


class _FaultError(Exception):
    def __init__(self, what: str, kind: object, culprit: int | None = None) -> None:
        super().__init__(what)
        self.kind, self.culprit = kind, culprit
        """What makes two faults the same, and the answer's place if that is known."""


class Reward:
    def __init__(self, function: Any, name: str, timeout: float) -> None:
        self.function, self.name, self.timeout = function, name, timeout
        self.signature = signature_of(function, name)
        self.unkept: set[str] = set()

    @property
    def place(self) -> str:
        code = getattr(functions.innermost(self.function), "__code__", None)
        return f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""


class Attempt:
    """`start` calls the function, and `finish` waits for what is asynchronous, so that several run side by side."""

    def __init__(self, reward: Reward, answers: Sequence[Answer], state: Any) -> None:
        self._reward, self._answers, self._state = reward, answers, state
        self._results: list[Any] = []
        self._awaited: dict[int, Awaitable[Any]] = {}
        self._metrics: dict[str, list[float]] = {}
        self._columns: dict[str, list[Any]] = {}
        self._call = 0
        self.values = np.full(len(answers), np.nan)
        self.extras: dict[str, np.ndarray] = {}

    def start(self) -> None:
        self._blaming(self._start)

    def finish(self) -> None:
        self._blaming(self._finish)

    def cancel(self) -> None:
        for call in self._awaited:
            self._results[call].cancel()

    def _start(self, limit: TimeLimit) -> None:
        run = {"trainer_state": self._state, "log_extra": self._log_extra, "log_metric": self._log_metric}
        for call, keywords in enumerate(self._reward.signature.calls(self._answers, run)):
            limit.renew()
            self._call = call
            result = self._reward.function(**keywords)
            if inspect.isawaitable(result):
                self._awaited[call], result = result, asyncio.run_coroutine_threadsafe(_outcome(result), _event_loop())
            self._results.append(list(result) if isinstance(result, Iterator) else result)

    def _finish(self, limit: TimeLimit) -> None:
        results = list(self._results)
        for call in self._awaited:
            limit.renew()
            self._call = call
            pending: Future[tuple[Any, BaseException | None]] = results[call]
            results[call], error = pending.result()
            if error is not None:
                raise error
        if self._reward.signature.takes_batches:
            results = _listed(results[0], len(self._answers))
        for place, result in enumerate(results):
            self._take(place, result)
        self._take_logs()

    def _limited(self, phase: Any) -> None:
        reward = self._reward
        limit = TimeLimit(reward.timeout, lambda: f"The reward {reward.name}{reward.place}{about(self._answers)}\n")
        try:
            limit.run(lambda: phase(limit))
        except (_FaultError, KeyboardInterrupt):
            raise
        except OverdueError as error:
            place = functions.place_in([*error.frames, *_awaiting(self._awaited.get(self._call))])
            if self._awaited:
                _abandon_loop()
            what = f"took more than {reward.timeout:g} s" + f" (at {place})" * bool(place)
            raise _FaultError(what, OverdueError, self._culprit) from None
        except BaseException as error:  # math-verify's timeout is no Exception, and neither is sys.exit
            place = functions.place_in(traceback.walk_tb(error.__traceback__))
            what = f"raised {functions.described(error)}{self._hint(error)}"
            raise _FaultError(what, (type(error), place), self._culprit) from error

    @property
    def _culprit(self) -> int | None:
        return None if self._reward.signature.takes_batches and len(self._answers) > 1 else self._call

    def _hint(self, error: BaseException) -> str:
        prompt = self._answers[self._culprit or 0].prompt
        if isinstance(error, KeyError):
            return f". The prompt's columns are: {listed(prompt.columns, 30) or 'none'}"
        if isinstance(error, TypeError | AttributeError) and re.search("string indices|'list'", str(error)):
            kind = "text" if isinstance(prompt.prompt, str) else "messages"
            return f". The prompts are {kind}, and so are the completions" * (
                "completions" in self._reward.signature.named
            )
        return ""

    def _blaming(self, phase: Any) -> None:
        try:
            self._limited(phase)
        except _FaultError as fault:
            self.cancel()
            found = self._narrowed(fault) if fault.culprit is None else [self._answers[fault.culprit]]
            count = len({each.prompt.id for each in self._answers})
            batch = f" That was on a batch of {count} prompts, and none was found to cause it alone. The first is:"
            remedy = "\nMend it, or raise reward_timeout." * (fault.kind is OverdueError)
            place = self._reward.place * ("(at " not in str(fault))
            shown = about(found) if found else batch * (count > 1) + about(self._answers)
            raise InterruptionError(
                f"The reward {self._reward.name}{place} {fault}.{shown}{remedy}"
            ) from fault.__cause__

    def _narrowed(self, fault: _FaultError) -> Sequence[Answer]:
        """The answers of the first prompt that fails in the same way by itself, or the one among them that does."""
        groups = [list(group) for _, group in itertools.groupby(self._answers, lambda each: each.prompt.id)]
        deadline = time.monotonic() + self._reward.timeout

        def fails(answers: Sequence[Answer]) -> bool:
            try:
                if time.monotonic() < deadline:
                    (again := Attempt(self._reward, answers, self._state))._limited(again._start)
                    again._limited(again._finish)
            except _FaultError as other:
                again.cancel()
                return other.kind == fault.kind
            return False

        guilty = groups[0] if len(groups) == 1 else next(filter(fails, groups), [])
        return guilty if fault.kind is OverdueError else next(filter(fails, ([each] for each in guilty)), guilty)

    def _take(self, place: int, result: Any) -> None:
        if isinstance(result, Mapping):
            if "score" not in result:
                raise _FaultError(f"returned a mapping without `score`, of: {listed(map(str, result))}", "score", place)
            for key, value in result.items():
                if key != "score":
                    self._keep(key, place, value)
            result = result["score"]
        if result is None:
            return
        if (number := _number(result)) is None or not math.isfinite(number):
            what = f"returned {repr(result)[:80]}, where a finite number is due, or None for 'does not apply'"
            raise _FaultError(what, "number", place)
        self.values[place] = number

    def _keep(self, key: object, place: int | slice, value: Any) -> None:
        if (number := _number(value)) is not None:
            name = "/".join(map(metric_name, [self._reward.name, *str(key).split("/")]))
            self.extras.setdefault(name, np.full(len(self._answers), np.nan))[place] = number
        elif value is not None and str(key) not in self._reward.unkept:
            self._reward.unkept.add(str(key))
            log.info("The reward %s gives %s, which is not a number and is not logged.", self._reward.name, key)

    def _log_metric(self, name: str, value: float) -> None:
        self._metrics.setdefault(name, []).append(float(value))

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._columns.setdefault(column, []).extend(values)

    def _take_logs(self) -> None:
        for name, logged in self._metrics.items():
            self._keep(name, slice(None), np.mean(logged))
        for name, values in self._columns.items():
            # A column of another length belongs to no answers.
            for place, value in enumerate(values) if len(values) == len(self._answers) else [(0, values)]:
                self._keep(name, place, value)


def _listed(result: Any, count: int) -> list[Any]:
    if hasattr(result, "tolist"):  # a reward model's scores have a last axis of one
        result = (result[:, 0] if getattr(result, "shape", None) == (count, 1) else result).tolist()
    if isinstance(result, str | bytes | Mapping | Set) or not isinstance(result, Iterable):
        raise _FaultError(f"returned {repr(result)[:80]}, where a list with a number for each answer is due", "list")
    if len(results := list(result)) != count:
        raise _FaultError(f"returned a list of length {len(results)} for {count} answers", "length")
    return results


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        value = value.item() if hasattr(value, "item") else value
        return None if isinstance(value, str | bytes) else float(value)
    return None


def _awaiting(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await


async def _outcome(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """A task's SystemExit would end the loop."""
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error


def _event_loop() -> asyncio.AbstractEventLoop:
    """In a thread, as TRL's is, since a notebook's main thread already runs one."""
    if not any(thread.is_alive() for thread in _loops):
        _loops.clear()
        loop = asyncio.new_event_loop()
        _loops[thread := threading.Thread(target=loop.run_forever, daemon=True)] = loop
        thread.start()
    return next(iter(_loops.values()))


def _abandon_loop() -> None:
    """If a coroutine blocks it, and then only."""
    answered = threading.Event()
    _event_loop().call_soon_threadsafe(answered.set)
    if not answered.wait(0.5):
        _loops.clear()
