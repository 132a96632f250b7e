"""How programs are compiled and measured."""

import platform
from dataclasses import dataclass
from typing import Literal

from selftaught.errors import UserError, require_at_least

_ALIASES = {"arm64": "aarch64", "amd64": "x86_64"}
MOST_LOOPS = 32
METHODS = ("bayes", "reptile", "scratch", "random")
"""Of searching. The first is the default."""


def _machine(triple: str) -> str:
    name = triple.partition("-")[0].lower()
    return _ALIASES.get(name, name)


@dataclass(frozen=True)
class Settings:
    """The fields are described in `UnrollTasks`, and by `selftaught unroll --help`."""

    compiler: str | None = None
    arch: str | None = None
    cpu: str | None = None
    runner: str | None = None
    reward: Literal["auto", "timed", "modelled"] = "auto"
    max_loops: int = 4
    pairs: int = 7
    timeout: float = 60.0
    size_penalty: float = 0.01
    store: str | None = None

    def __post_init__(self) -> None:
        require_at_least(1, max_loops=self.max_loops)
        require_at_least(3, pairs=self.pairs)
        require_at_least(0.1, timeout=self.timeout)
        require_at_least(0, size_penalty=self.size_penalty)
        if self.max_loops > MOST_LOOPS:
            raise UserError(f"max_loops is {self.max_loops}; the limit is {MOST_LOOPS}.")
        if self.reward not in ("auto", "timed", "modelled"):
            raise UserError(f"reward is {self.reward!r}; set it to auto, timed or modelled.")
        if self.reward == "timed" and self.foreign and not self.runner:
            raise UserError(
                f"Time on {self.arch} needs a runner that reaches real hardware. An emulator's time says nothing of it."
            )

    @property
    def machine(self) -> str:
        return _machine(self.arch or platform.machine())

    @property
    def foreign(self) -> bool:
        return self.machine != _machine(platform.machine())

    @property
    def modelled(self) -> bool:
        return self.reward == "modelled" or (self.foreign and not self.runner)

    @property
    def label(self) -> str:
        """Begins the name of every figure, so that an estimate never passes for a time."""
        return "modelled_" if self.modelled else ""
