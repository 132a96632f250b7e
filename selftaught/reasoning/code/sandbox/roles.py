"""What a confined process does: it runs a program, or it judges one by test code.

They are separate processes, so a program never sees a test's expected values and cannot touch the comparison.
"""

import builtins
import importlib
import marshal
import re
import sys
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import frames, values


def _reply(descriptor: int, work: Callable[..., Any], *arguments: Any, abridged: bool = False) -> None:
    try:
        payload = frames.VALUE + (values.abridge if abridged else values.encode)(work(*arguments))
    except BaseException as error:  # sys.exit is a failure like any other
        error.__traceback__ = None  # its frames may hold what filled the memory
        known = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")
        payload = frames.ERROR + f"{known}: {str(error)[:200]}".removesuffix(": ").encode(errors="replace")
    frames.send(descriptor, payload)


def _namespace() -> dict[str, Any]:
    sys.modules["program"] = module = types.ModuleType("program")
    return vars(module)


def run_program(requests: int, replies: int) -> None:
    """Reply once the program has loaded, and then to each call."""
    receiver, namespace = frames.Receiver(requests), _namespace()
    source, name, calls, abridged = marshal.loads(receiver.receive())

    def load() -> None:
        exec(source, namespace)
        if not callable(namespace.get(name)):
            raise NameError(f"the program does not define {name}")

    def call(arguments: str | bytes) -> Any:
        if isinstance(arguments, str):
            return eval(f"{name}({arguments}\n)", namespace)
        return namespace[name](*marshal.loads(arguments))

    def call_for_judge(arguments: tuple, keywords: dict[str, Any]) -> Any:
        return [namespace[name](*arguments, **keywords), *arguments, *keywords.values()]

    _reply(replies, load)
    for arguments in calls:
        _reply(replies, call, arguments, abridged=abridged)
    while True:
        _reply(replies, call_for_judge, *marshal.loads(receiver.receive()))


class _ProgramLost(BaseException):
    """Not an Exception, which a test that expects an error would take for a pass."""


def run_judge(job: int, verdicts: int, requests: int, replies: int) -> None:
    """Run each test with the function replaced by calls to the program's process."""
    setup, name, tests, limit = marshal.loads(frames.Receiver(job).receive())
    receiver, namespace = frames.Receiver(replies), _namespace()

    def answer() -> Any:
        try:
            payload = receiver.receive(limit=limit)
        except EOFError:
            raise _ProgramLost("the program ended without an answer") from None
        except frames.TooLargeError:
            raise _ProgramLost("the result is too large") from None
        if payload[:1] == frames.VALUE:
            return values.decode(payload[1:])
        kind, _, message = payload[1:].decode(errors="replace").partition(": ")
        error = getattr(builtins, kind, None)
        if isinstance(error, type) and issubclass(error, Exception) and not issubclass(error, UnicodeError):
            raise error(message)
        raise ValueError(message) if kind.startswith("Unicode") else _ProgramLost(f"{kind}: {message}")

    def remote(*arguments: Any, **keywords: Any) -> Any:
        try:
            request = marshal.dumps((arguments, keywords))
        except ValueError:
            raise _ProgramLost("a test may pass only plain built-in values to the program") from None
        frames.send(requests, request)
        result, *after = answer()
        for argument, changed in zip([*arguments, *keywords.values()], after, strict=True):  # it may work in place
            if type(argument) in (list, dict, set) and type(changed) is type(argument) and changed != argument:
                argument.clear()
                (argument.extend if isinstance(argument, list) else argument.update)(changed)
        return result

    def prepare() -> None:
        answer()
        # MBPP's tests count on the solution's imports.
        for first, second in set(re.findall(r"(?<![\w.])(\w+)\.(\w+)", " ".join([setup, *tests]))):
            if (module := {"np": "numpy"}.get(first, first)) in sys.stdlib_module_names | {"numpy"}:
                with suppress(ImportError):
                    namespace[first] = importlib.import_module(module)
                    if not hasattr(namespace[first], second):
                        importlib.import_module(f"{module}.{second}")
        namespace.update({each: getattr(typing, each) for each in typing.__all__}, __name__="__main__")
        namespace[name] = remote
        exec(setup, namespace)

    _reply(verdicts, prepare)
    for test in tests:
        _reply(verdicts, exec, test, namespace)
