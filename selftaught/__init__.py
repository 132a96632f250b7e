"""Lightning modules for models that choose or make their own training data.

Importing this package registers its Gymnasium environments, and loads no torch, so that it stays quick.
"""

from typing import TYPE_CHECKING, Any

import gymnasium

from selftaught.errors import DivergenceError, UserError
from selftaught.run.exhibits import Table

if TYPE_CHECKING:
    from selftaught.callbacks.run_directory import RunDirectory

__version__ = "0.1.0"
__all__ = ["DivergenceError", "RunDirectory", "Table", "UserError"]

gymnasium.register(
    "selftaught/BlockBlast-v0",
    entry_point="selftaught.blockblast.env:BlockBlast",
    vector_entry_point="selftaught.blockblast.env:BlockBlastVector",
)
gymnasium.register("selftaught/LoopUnroll-v0", entry_point="selftaught.unroll.env:LoopUnroll")
gymnasium.register("selftaught/Doors-v0", entry_point="selftaught.rl.doors:Doors")


def __getattr__(name: str) -> Any:
    if name == "RunDirectory":
        from selftaught.callbacks.run_directory import RunDirectory

        return RunDirectory
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
