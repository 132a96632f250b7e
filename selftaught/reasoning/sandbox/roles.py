"""What a confined process does: it runs a program, or it judges one by test code.

They are separate processes, so a program never sees a test's expected values and cannot touch the comparison.
"""

import builtins
import importlib
import marshal
import re
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import frames, values


def _reply(descriptor: int, work: Callable[..., Any], *arguments: Any) -> None:
    try:
        payload = frames.VALUE + values.encode(work(*arguments))
    except BaseException as error:  # sys.exit is a failure like any other
        error.__traceback__ = None  # its frames may hold what filled the memory
        known = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")
        payload = frames.ERROR + f"{known}: {str(error)[:200]}".removesuffix(": ").encode(errors="replace")
    frames.send(descriptor, payload)


def _namespace() -> dict[str, Any]:
    sys.modules["program"] = module = types.ModuleType("program")
    return vars(module)


def run_program(requests: int, replies: int) -> None:
    """Reply first with the names of the program's functions, and then to each call."""
    receiver, namespace = frames.Receiver(requests), _namespace()
    source, name, calls = marshal.loads(receiver.receive())

    def load() -> list[str]:
        exec(source, namespace)
        if not callable(namespace.get(name)):
            raise NameError(f"the program does not define {name}")
        return [key for key, value in namespace.items() if callable(value)]

    def call(arguments: str | bytes) -> Any:
        if isinstance(arguments, str):
            return eval(f"{name}({arguments}\n)", namespace)
        return namespace[name](*marshal.loads(arguments))

    def call_for_judge(function: str, arguments: tuple, keywords: dict[str, Any]) -> Any:
        return [namespace[function](*arguments, **keywords), arguments]

    _reply(replies, load)
    for arguments in calls:
        _reply(replies, call, arguments)
    while True:
        _reply(replies, call_for_judge, *marshal.loads(receiver.receive()))


class _ProgramLost(BaseException):
    """Not an Exception, which a test that expects an error would take for a pass."""


def run_judge(job: int, verdicts: int, requests: int, replies: int) -> None:
    """Run each test with the program's functions replaced by calls to the program's process."""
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

    def remote(function: str) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                request = marshal.dumps((function, arguments, keywords))
            except ValueError:
                raise _ProgramLost("a test may pass only plain built-in values to the program") from None
            frames.send(requests, request)
            result, after = answer()
            for argument, changed in zip(arguments, after, strict=True):  # the function may work in place
                if type(argument) in (list, dict, set) and type(changed) is type(argument) and changed != argument:
                    argument.clear()
                    (argument.extend if isinstance(argument, list) else argument.update)(changed)
            return result

        return call

    def prepare() -> None:
        for module in sys.stdlib_module_names.intersection(re.findall(r"(?<![\w.])(\w+)\.\w", " ".join(tests))):
            with suppress(ImportError):  # MBPP's tests count on the solution's imports
                namespace[module] = importlib.import_module(module)
        for function in answer():
            if isinstance(function, str) and function.isidentifier() and not hasattr(builtins, function):
                namespace.setdefault(function, remote(function))
        namespace[name] = remote(name)
        exec(setup, namespace)
        namespace[name] = remote(name)  # the setup may hold the function's stub

    _reply(verdicts, prepare)
    for test in tests:
        _reply(verdicts, exec, test, namespace)
