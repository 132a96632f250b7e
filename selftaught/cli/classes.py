"""The classes that a config may give by their short names."""

import importlib
import pkgutil
from contextlib import suppress

_HOMES = ("lightning_modules", "datamodules", "callbacks", "strategies", "trackers", "language", "rl", "reasoning")


def short_names() -> dict[str, str]:
    """Each one's class path."""
    homes = [importlib.import_module(f"selftaught.{name}") for name in (*_HOMES, "blockblast", "sampling")]
    return {name: f"{home.__name__}.{name}" for home in homes for name in home.__all__}


def find_class(path: str) -> type | None:
    """None leaves the complaint to the parser. Finding a class imports it, and the parser then knows its short name."""
    with suppress(ImportError, AttributeError, ValueError):
        return found if isinstance(found := pkgutil.resolve_name(short_names().get(path, path)), type) else None
    return None
