"""Objects as a config holds them: a `class_path`, and `init_args` that are primitives."""

import dataclasses
import enum
import inspect
import os
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from selftaught.errors import UserError

_UNSTORED = "<not stored: "
_DEPTH_LIMIT = 20


class Recorded:
    """Remembers its constructor's arguments, so that a checkpoint or a config can say how to make it again."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        vars(made)["_arguments"] = (args, kwargs)
        return made


def forget_lists(thing: Recorded, given: list[Any]) -> None:
    """Where one of `given` was an argument of `thing`, it counts as `unstored` if it is a list, or its lists do."""

    def without(value: Any) -> Any:
        return unstored("list") if isinstance(value, list | tuple) else value

    def kept(value: Any) -> Any:
        if not any(value is each for each in given):
            return value
        return {key: without(each) for key, each in value.items()} if isinstance(value, Mapping) else without(value)

    args, kwargs = vars(thing)["_arguments"]
    vars(thing)["_arguments"] = (tuple(map(kept, args)), {name: kept(value) for name, value in kwargs.items()})


def class_of(thing: object) -> type:
    """Its own class, beneath the one that FSDP puts in its place."""
    return next(each for each in type(thing).__mro__ if not each.__module__.startswith("torch.distributed"))


def path_of(kind: Any) -> str:
    """The shortest path that imports a class or a function, which for ours is the public one."""
    parts, name = kind.__module__.split("."), kind.__qualname__
    homes = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    home = next((each for each in homes if getattr(sys.modules.get(each), name, None) is kind), None)
    return unstored(name) if home is None else f"{home}.{name}"


def resolve(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {path}. Define it at the top of a module that can be imported from here, and not in the "
            "script that trains."
        ) from error


def unstored(what: str) -> str:
    """Stands for a value that no config can hold."""
    return f"{_UNSTORED}{what}>"


def is_unstored(value: Any) -> bool:
    """Whether any part of a description is missing."""
    if isinstance(value, dict | list):
        return any(map(is_unstored, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value.startswith(_UNSTORED)


def arguments_of(thing: Any) -> dict[str, Any] | None:
    """What its constructor was given, with the defaults, or None if it does not say."""
    kind = class_of(thing)
    if dataclasses.is_dataclass(thing):
        return {each.name: getattr(thing, each.name) for each in dataclasses.fields(thing) if each.init}
    constructors = [vars(each)["__init__"] for each in kind.__mro__[:-1] if "__init__" in vars(each)]
    if not isinstance(thing, Recorded):
        plain = not constructors or len(inspect.signature(constructors[0]).parameters) == 1
        return {} if plain and kind.__module__ != "builtins" else None
    args, kwargs = vars(thing)["_arguments"]
    found: dict[str, Any] = {}
    for constructor in constructors:  # `*args` are taken to go on to the next
        bound = inspect.signature(constructor).bind_partial(thing, *args, **kwargs)
        if constructor is constructors[0]:
            bound.apply_defaults()
        args, kwargs = (), {}
        for name, value in list(bound.arguments.items())[1:]:
            how = bound.signature.parameters[name].kind
            if how is inspect.Parameter.VAR_POSITIONAL:
                args = value
            else:
                found |= value if how is inspect.Parameter.VAR_KEYWORD else {name: value}
        if not args:
            break
    return found


def describe_arguments(arguments: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """A function or a class that is an argument goes by its path, which the parser then imports."""

    def described(value: Any) -> Any:
        if isinstance(value, list | tuple) and any(map(inspect.isfunction, value)):
            return list(map(described, value))
        return path_of(value) if inspect.isfunction(value) or inspect.isclass(value) else describe(value, depth)

    return {name: described(value) for name, value in arguments.items()}


def describe(value: Any, depth: int = 0) -> Any:
    """`value` in primitives. What cannot be is `unstored`."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic | os.PathLike):
        value = value.item() if isinstance(value, np.generic) else os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    kind = class_of(value)
    if depth > _DEPTH_LIMIT:
        return unstored(kind.__name__)
    if isinstance(value, list | tuple):
        return [describe(each, depth + 1) for each in value]
    if isinstance(value, Mapping) and all(type(key) in (int, str) for key in value):
        return {key: describe(each, depth + 1) for key, each in value.items()}
    if inspect.isclass(value) or (arguments := arguments_of(value)) is None:
        return unstored(getattr(value, "__name__", kind.__name__))
    described = describe_arguments(arguments, depth + 1)
    if all(map(dataclasses.is_dataclass, kind.__mro__[:-1])):  # jsonargparse's notation for a group of settings
        return described
    return {"class_path": path_of(kind), "init_args": described}


def rebuild_arguments(kind: type, described: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `kind` that `describe_arguments` stands for, less any that it does not take."""
    from jsonargparse import ArgumentError, ArgumentParser

    names = {
        each.partition(".")[0] for each in ArgumentParser().add_method_arguments(kind, "__init__", fail_untyped=False)
    }
    taken = {key: value for key, value in described.items() if key in names}
    if missing := [f"{key} is {value}" for key, value in taken.items() if is_unstored(value)]:
        raise UserError(f"{kind.__name__} cannot be rebuilt: {'; '.join(missing)}. Pass it as a keyword argument.")
    parser = ArgumentParser(exit_on_error=False)
    parser.add_method_arguments(kind, "__init__", fail_untyped=False, skip=names - taken.keys())
    try:
        return dict(vars(parser.instantiate(parser.parse_object(taken))))
    except (ArgumentError, ValueError, TypeError) as error:
        raise UserError(f"{kind.__name__} cannot be rebuilt from its stored settings: {error}") from error
