"""`selftaught/Doors-v0`: a small family of tasks for meta-learning."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from selftaught.errors import UserError

ROOMS, DOORS = 6, 8


class Doors(gymnasium.Env):
    """An episode passes through six rooms of eight doors each, and the right door of a room pays 1.

    Throughout the family, only two doors of each room are ever right. Which of the two cannot be seen.

    Args:
        layout: From 0 to 63. Each bit chooses one room's door.
    """

    def __init__(self, layout: int = 0) -> None:
        if layout not in range(2**ROOMS):
            raise UserError(f"layout is {layout}; set it to a whole number from 0 to {2**ROOMS - 1}.")
        self.observation_space, self.action_space = spaces.Discrete(ROOMS + 1), spaces.Discrete(DOORS)
        self._right = [(3 * room + 5 * (layout >> room & 1)) % DOORS for room in range(ROOMS)]
        self._room = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.int64, dict]:
        super().reset(seed=seed)
        self._room = 0
        return np.int64(0), {}

    def step(self, action: Any) -> tuple[np.int64, float, bool, bool, dict[str, Any]]:
        reward = float(action == self._right[self._room])
        self._room += 1
        return np.int64(self._room), reward, self._room == ROOMS, False, {}

    def state_dict(self) -> dict[str, int]:
        return {"room": self._room}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._room = state["room"]
