"""Refuses null, or a key with nothing after it, for a setting that cannot be none. jsonargparse lets both through."""

import dataclasses
import inspect
import pkgutil
import types
from typing import Any, Literal, Union, get_args, get_origin

from jsonargparse import Namespace

from selftaught.errors import UserError


def refuse_nulls(kind: type | None, settings: Any, key: str) -> None:
    """`settings` are the arguments of `kind`, or name a class themselves."""
    if isinstance(settings, list):
        for each in settings:
            refuse_nulls(None, each, key)
    if not isinstance(settings, Namespace):
        return
    if "class_path" in settings:
        kind, settings = pkgutil.resolve_name(settings["class_path"]), settings.get("init_args") or Namespace()
    # A user's own annotations may be looser than they say.
    checked = kind is not None and kind.__module__.startswith(("selftaught.", "lightning."))
    parameters = inspect.signature(kind).parameters if kind and checked else {}
    for name, value in vars(settings).items():
        hint = parameters[name].annotation if name in parameters else Any
        if value is None and not _may_be_none(hint) and parameters[name].default is not None:
            raise UserError(f"{key}.{name} is empty or null. Give it a value, or leave it out.")
        group = next((each for each in (hint, *get_args(hint)) if dataclasses.is_dataclass(each)), None)
        refuse_nulls(group, value, f"{key}.{name}")


def _may_be_none(hint: Any) -> bool:
    if get_origin(hint) in (Union, types.UnionType, Literal):
        return any(map(_may_be_none, get_args(hint))) if get_origin(hint) is not Literal else None in get_args(hint)
    return hint in (Any, type(None), inspect.Parameter.empty) or isinstance(hint, str)
