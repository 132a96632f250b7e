"""Block Blast: the game, and networks that play it. Importing the game alone loads no torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from selftaught.blockblast.afterstate import Afterstate
    from selftaught.blockblast.convolutional import Convolutional

__all__ = ["Afterstate", "Convolutional"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{name.lower()}"), name)
