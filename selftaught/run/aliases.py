"""Settings that have a flat name beside their place in a group. A class lists them in `ALIASES`."""

import inspect
import pkgutil
from contextlib import suppress
from typing import Any


def aliases_of(kind: type | None, to_compare: bool = False) -> dict[str, str]:
    """Each alias's `group.setting`.

    A subclass's own constructor may read the flat names, so it is given its settings as they were written. Those that
    it passes on can still be compared in their groups.
    """
    if kind is None or not (owner := next((each for each in kind.__mro__ if "ALIASES" in vars(each)), None)):
        return {}
    if not to_compare and inspect.getattr_static(kind, "__init__") is not inspect.getattr_static(owner, "__init__"):
        return {}
    own = inspect.signature(kind).parameters
    return {alias: target for alias, target in vars(owner)["ALIASES"].items() if alias not in own}


def grouped(settings: dict[str, Any], to_compare: bool = False) -> dict[str, Any]:
    """A run's complete settings without aliases. One that is null was not given."""
    data, aliases = settings.get("data"), {}
    with suppress(ImportError, AttributeError, ValueError, KeyError, TypeError):
        aliases = aliases_of(pkgutil.resolve_name(data["class_path"]), to_compare)  # type: ignore[index]
    if not aliases or not isinstance(data, dict):
        return settings
    arguments = dict(data.get("init_args") or {})
    for alias in [name for name in arguments if name in aliases]:
        value, (group, name) = arguments.pop(alias), aliases[alias].split(".")
        held = arguments.get(group) or {}
        arguments[group] = held | {name: held.get(name) if value is None else value}
    return settings | {"data": data | {"init_args": arguments}}
