"""The observation and action spaces that PPO takes, and batches of their values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from selftaught.errors import UserError

Arrays = np.ndarray | dict[str, np.ndarray]
Tensors = torch.Tensor | dict[str, torch.Tensor]
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiBinary)


def require_supported(observations: Space, actions: Space, name: str) -> None:
    for leaf in leaves_of(observations).values():
        if not isinstance(leaf, _LEAVES):
            raise UserError(
                f"{name} has a {type(leaf).__name__} observation space. PPO takes Box, Discrete, MultiBinary, and a "
                "flat Dict of those; the wrapper gymnasium.wrappers.FlattenObservation converts most others."
            )
    flat_choices = isinstance(actions, spaces.MultiDiscrete) and len(actions.shape) == 1
    if not (flat_choices or isinstance(actions, spaces.Box | spaces.Discrete)):
        raise UserError(
            f"{name} has a {type(actions).__name__} action space. PPO takes Discrete, a flat MultiDiscrete, and Box."
        )


def outputs_for(actions: Space) -> int:
    """The logits, or the means, that describe an action's distribution."""
    return spaces.flatdim(actions)


def each(function: Callable[..., Any], *batches: Any) -> Any:
    """Apply `function` to arrays, or to each key of dictionaries of them."""
    if isinstance(batches[0], dict):
        return {key: function(*(batch[key] for batch in batches)) for key in batches[0]}
    return function(*batches)


def stack(values: Sequence[Any]) -> Any:
    return each(lambda *parts: np.array(parts), *values)


def to_tensors(batch: Any) -> Any:
    """float64 becomes float32, which every device has."""
    return each(lambda x: torch.from_numpy(x.astype(np.float32) if x.dtype == np.float64 else x), batch)


def for_environment(actions: np.ndarray, space: Space) -> np.ndarray:
    """A policy counts choices from 0, and its Gaussian knows no bounds."""
    if isinstance(space, spaces.Box):
        return actions.reshape(-1, *space.shape).clip(space.low, space.high).astype(space.dtype)
    return actions + space.start  # type: ignore[attr-defined]


def leaves_of(space: Space) -> dict[str, Space]:
    """A Dict's members, or any other space under the empty key."""
    return dict(space.items()) if isinstance(space, spaces.Dict) else {"": space}


def is_image(space: Space) -> bool:
    return (
        isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8 and space.high.min() == 255
    )


def describe(space: Space) -> dict[str, Any]:
    """A space as tensors and primitives."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "spaces": {key: describe(inner) for key, inner in space.items()}}
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": torch.tensor(space.low), "high": torch.tensor(space.high)}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}
    sizes = space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n  # type: ignore[attr-defined]
    return {"kind": type(space).__name__, "n": sizes.tolist(), "start": space.start.tolist()}  # type: ignore[attr-defined]


def restore(described: dict[str, Any]) -> Space:
    if described["kind"] == "Dict":
        return spaces.Dict([(key, restore(inner)) for key, inner in described["spaces"].items()])
    if described["kind"] == "Box":
        low, high = (described[bound].cpu().numpy().copy() for bound in ("low", "high"))
        return spaces.Box(low, high, dtype=low.dtype.type)
    if described["kind"] == "MultiBinary":
        return spaces.MultiBinary(described["n"])
    kind = spaces.MultiDiscrete if isinstance(described["n"], list) else spaces.Discrete
    return kind(described["n"], start=described["start"])
