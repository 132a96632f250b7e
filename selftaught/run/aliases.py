"""Settings that have a flat name beside their place in a group. A class lists them in `ALIASES`."""

import inspect
import pkgutil
from contextlib import suppress
from typing import Any


def aliases_of(kind: type | None) -> dict[str, str]:
    """Each alias's `group.setting`. A subclass that names one among its own arguments keeps it."""
    if kind is None or not (aliases := getattr(kind, "ALIASES", {})):
        return {}
    own = inspect.signature(kind).parameters
    return {} if own.keys() & aliases.keys() else aliases


def grouped(settings: dict[str, Any]) -> dict[str, Any]:
    """A run's complete settings without aliases. One that is null was not given."""
    data, aliases = settings.get("data"), {}
    with suppress(ImportError, AttributeError, ValueError, KeyError, TypeError):
        aliases = aliases_of(pkgutil.resolve_name(data["class_path"]))  # type: ignore[index]
    if not aliases or not isinstance(data, dict):
        return settings
    arguments = dict(data.get("init_args") or {})
    for alias in [name for name in arguments if name in aliases]:
        value, (group, name) = arguments.pop(alias), aliases[alias].split(".")
        held = arguments.get(group) or {}
        arguments[group] = held | {name: held.get(name) if value is None else value}
    return settings | {"data": data | {"init_args": arguments}}
