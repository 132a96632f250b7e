"""EvalPlus's conventions: the argument types that JSON loses, and when an output counts as the reference's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_ROOT_TOLERANCE = 1e-4


def _tuples(items: Any) -> list[Any]:
    return [tuple(item) for item in items]


def _deep_tuple(value: Any) -> Any:
    return tuple(map(_deep_tuple, value)) if isinstance(value, list) else value


def _every(convert: Callable[[Any], Any]) -> Callable[[list[Any]], list[Any]]:
    return lambda arguments: [convert(each) for each in arguments]


def _only(place: int, convert: Callable[[Any], Any]) -> Callable[[list[Any]], list[Any]]:
    return lambda arguments: [convert(each) if number == place else each for number, each in enumerate(arguments)]


_CONVERSIONS: dict[str, Callable[[list[Any]], list[Any]]] = {
    "2 116 132 143 222 261 273 394 399 421 424 429 470 560 579 596 616 630 726 740 744 809": _every(tuple),
    "63 64 70 94 120 237 272 299 400 409 417 438 473 614 780": _every(_tuples),
    "75 413 444 753": _only(0, _tuples),
    "250 307 405 446 617 720 763 808": _only(0, tuple),
    "106 750": _only(1, tuple),
    "259 401 445": _every(lambda rows: tuple(_tuples(rows))),
    "278": _only(0, lambda items: tuple(tuple(each) if isinstance(each, list) else each for each in items)),
    "580 615 791": _every(_deep_tuple),
    "722": _only(0, lambda mapping: {key: tuple(value) for key, value in mapping.items()}),
    "115": _only(0, lambda items: [set(each) if isinstance(each, list) and each else {} for each in items]),
    "124": lambda arguments: [float(arguments[0]), complex(arguments[1])],
    "252": _every(complex),
}
_CONVERSION_OF = {f"Mbpp/{number}": convert for numbers, convert in _CONVERSIONS.items() for number in numbers.split()}
_AS_SETS = {f"Mbpp/{number}" for number in (2, 7, 111, 140, 232, 249, 579, 769)}
_NOT_NONE = {f"Mbpp/{number}" for number in (737, 787, 794)}


def converted(task_id: str, arguments: list[Any]) -> list[Any]:
    return _CONVERSION_OF.get(task_id, list)(arguments)


def _digit_distance(first: int, second: int) -> int:
    width = max(len(str(first)), len(str(second)))
    return sum(abs(int(a) - int(b)) for a, b in zip(str(first).zfill(width), str(second).zfill(width), strict=True))


_ALSO_ACCEPTED: dict[str, Callable[..., Any]] = {
    "Mbpp/581": lambda base, height: round(base**2 + 2 * base * math.sqrt((base / 2) ** 2 + height**2)),
    "Mbpp/558": _digit_distance,
    "Mbpp/295": lambda *_: 0,
}


class Oracle:
    """Judges one sample's outputs on one set of inputs, in order: a tolerance, once raised for floats, stays raised."""

    def __init__(self, task_id: str, tolerance: float) -> None:
        self.task_id, self.tolerance = task_id, tolerance

    def note(self, expected: Any) -> None:
        floats = expected if isinstance(expected, list | tuple) else [expected]
        if not self.tolerance and floats and all(isinstance(each, float) for each in floats):
            self.tolerance = 1e-6

    def accepts(self, arguments: list[Any], found: Any, expected: Any) -> bool:
        try:
            return self._special(arguments, found, expected) or found == expected or self._close(found, expected)
        except (TypeError, ValueError, ArithmeticError, RecursionError):
            return False

    def _special(self, arguments: list[Any], found: Any, expected: Any) -> bool:
        if self.task_id in _AS_SETS:
            return set(found) == set(expected)
        if self.task_id in _NOT_NONE:
            return (found if isinstance(found, bool) else found is not None) == (expected is not None)
        if self.task_id == "HumanEval/32":
            return abs(sum(each * math.pow(found, power) for power, each in enumerate(arguments[0]))) <= _ROOT_TOLERANCE
        if self.task_id in _ALSO_ACCEPTED and found != expected:
            return found == _ALSO_ACCEPTED[self.task_id](*arguments)
        return self.task_id == "Mbpp/164"

    def _close(self, found: Any, expected: Any) -> bool:
        self.note(expected)
        if not self.tolerance or type(found) is not type(expected):
            return False
        if isinstance(expected, list | tuple) and len(found) != len(expected):
            return False
        with np.errstate(all="ignore"):
            return bool(np.allclose(found, expected, rtol=1e-7, atol=self.tolerance))
