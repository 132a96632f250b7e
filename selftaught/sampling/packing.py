"""Turns the values that samplers commonly hold into what `torch.load(weights_only=True)` opens, and back."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch

_TAG = "selftaught.packed"
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (set, frozenset, Counter, OrderedDict, dict)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}


class Unpackable(TypeError):
    """The message is the name of the type."""


def pack(value: Any) -> Any:
    """A copy that shares nothing with `value`. Tensors and primitives keep their form."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str, bytes):
        return value
    if kind in (list, tuple):
        return kind(map(pack, value))
    if kind is dict and all(type(key) in (str, int) for key in value):
        return {key: pack(inner) for key, inner in value.items()}
    if kind is torch.Tensor:
        return value.detach().clone()
    if kind in _COLLECTIONS.values():
        return _tagged(kind.__name__, list(value.items() if isinstance(value, dict) else value))
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return _tagged("defaultdict", value.default_factory.__name__, list(value.items()))
    if kind is deque:
        return _tagged("deque", list(value), value.maxlen)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return _tagged("array" if kind is np.ndarray else "scalar", data, value.dtype.str, value.shape)
    if kind is np.random.Generator:
        return _tagged("Generator", value.bit_generator.state)
    if kind is np.random.RandomState:
        return _tagged("RandomState", value.get_state())
    if kind is random.Random:
        return _tagged("Random", value.getstate())
    raise Unpackable(kind.__name__)


def _tagged(*parts: Any) -> dict[str, Any]:
    return {_TAG: pack(parts)}


def unpack(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(unpack, value))
    if not isinstance(value, dict):
        return value.clone() if torch.is_tensor(value) else value
    if _TAG not in value:
        return {key: unpack(inner) for key, inner in value.items()}
    made: Any
    match unpack(value[_TAG]):
        case ("defaultdict", factory, items):
            made = defaultdict(_FACTORIES[factory], items)
        case ("deque", items, length):
            made = deque(items, length)
        case (("array" | "scalar") as kind, data, dtype, shape):
            array = np.frombuffer(data.cpu().numpy().tobytes(), dtype).reshape(shape).copy()
            made = array if kind == "array" else array[()]
        case ("Generator", state):
            made = np.random.Generator(getattr(np.random, state["bit_generator"])())
            made.bit_generator.state = state
        case ("RandomState", state):
            (made := np.random.RandomState()).set_state(state)
        case ("Random", state):
            (made := random.Random()).setstate(state)
        case (kind, items):
            made = _COLLECTIONS[kind](dict(items) if issubclass(_COLLECTIONS[kind], dict) else items)
    return made
