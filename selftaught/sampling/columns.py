"""A sampler's state as tensors with an entry for each topic. A dict by name is too slow for a million."""

import json
from collections.abc import Sequence

import numpy as np
import torch

FEW = 10_000
"""The most topics whose state is stored by name."""


def stored_names(names: Sequence[str]) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(list(names), separators=(",", ":")).encode()), dtype=torch.uint8)


def stored(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values.copy())


class Matched:
    """Puts columns that were stored for the names `then` in the order of the names `now`."""

    def __init__(self, then: torch.Tensor, now: Sequence[str]) -> None:
        self._places = None
        if not torch.equal(then := then.cpu(), stored_names(now)):
            places = {name: place for place, name in enumerate(json.loads(then.numpy().tobytes()))}
            self._places = np.array([places.get(name, -1) for name in now])

    def __call__(self, column: torch.Tensor, default: float) -> np.ndarray:
        """A name that is new gets `default`."""
        values = column.cpu().numpy()
        if self._places is None:
            return values.copy()
        return np.append(values, np.array(default, values.dtype))[self._places]
