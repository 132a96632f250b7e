"""How config layers and flags combine, where jsonargparse alone would surprise."""

import copy
import inspect
from contextlib import suppress
from typing import Any

import yaml

from selftaught.cli.classes import find_class
from selftaught.cli.configs import Layer

_ADDITIVE, _PARTS = ("callbacks", "logger"), ("model", "data")


def as_arguments(layers: list[Layer], flags: list[str]) -> list[str]:
    """The command line for jsonargparse: each layer in turn, and then the flags, which therefore win."""
    classes: dict[str, str] = {}
    layers = [{key: copy.deepcopy(value) for key, value in layer.items() if key != "throughput"} for layer in layers]
    arguments = []
    for layer in filter(None, [*layers, {"trainer": _stack_additions(layers)}]):
        arguments += [*_class_changes(layer, "", classes), f"--config={yaml.safe_dump(layer, sort_keys=False)}"]
    pending = flags[::-1]
    while pending:
        name, equals, value = (flag := pending.pop()).partition("=")
        if not name.startswith("--") or not (equals or (pending and not pending[-1].startswith("--"))):
            arguments.append(flag)
        else:
            arguments.append(_flag(name, value if equals else pending.pop(), classes))
    return arguments


def _flag(name: str, value: str, classes: dict[str, str]) -> str:
    key = name.removeprefix("--").replace(".init_args", "")
    if _takes_text(key, value, classes):  # as a flag, `f(x): # y` would be read as YAML
        return "--config=" + yaml.safe_dump(_nested(key, value), default_style='"')
    if key.removeprefix("trainer.") in _ADDITIVE and value.lower() not in ("true", "false", "null"):
        return f"{name}+={value}"
    with suppress(yaml.YAMLError):
        if (key in classes or key in _PARTS) and _is_new_class(key, yaml.safe_load(value), classes):
            return f"{name}:discard={value}"
    return f"{name}={value}"


def _takes_text(key: str, value: str, classes: dict[str, str]) -> bool:
    owner, _, name = key.rpartition(".")
    kind = find_class(classes[owner]) if owner in classes else None
    wanted = getattr(kind and inspect.signature(kind).parameters.get(name), "annotation", None)
    return wanted in (str, "str") or (wanted in (str | None, "str | None") and value != "null")


def _nested(key: str, value: str) -> Layer:
    outer, dot, inner = key.partition(".")
    return {outer: _nested(inner, value) if dot else value}


def _class_path(entry: Any) -> str:
    return str(entry.get("class_path") if isinstance(entry, dict) else entry)


def _class_name(entry: Any) -> str:
    return _class_path(entry).rpartition(".")[2]


def _is_new_class(key: str, value: Any, classes: dict[str, str]) -> bool:
    """Whether `value` names another class for `key` than the one in `classes`, which it then replaces."""
    if not (
        "class_path" in value if isinstance(value, dict) else isinstance(value, str) and key in (*classes, *_PARTS)
    ):
        return False
    before, classes[key] = classes.get(key), _class_path(value)
    if before is None or _class_name(before) == _class_name(value):
        return False
    for inner in [name for name in classes if name.startswith(f"{key}.")]:
        del classes[inner]
    return True


def _class_changes(value: Any, key: str, classes: dict[str, str]) -> list[str]:
    """Flags that start each new class from its defaults. Otherwise Pampar would inherit the Decoder's width."""
    changes = []
    if _is_new_class(key, value, classes):
        changes.append(f"--{key}:discard={value['class_path'] if isinstance(value, dict) else value}")
    for name, inner in value.items() if isinstance(value, dict) else ():
        if name != "class_path":
            changes += _class_changes(inner, key if name == "init_args" else f"{key}.{name}".lstrip("."), classes)
    return changes


def _stack_additions(layers: list[Layer]) -> dict[str, list[Any]]:
    """Take every layer's loggers and callbacks out, and join them: a plain list would replace the earlier ones.

    A class that a later layer names again takes the place of the earlier entry, so that it can be set up differently.
    """
    stacked: dict[str, list[Any]] = {key: [] for key in _ADDITIVE}
    for layer in layers:
        trainer = layer["trainer"] if isinstance(layer.get("trainer"), dict) else {}
        for key, entries in stacked.items():
            for holder, name in ((trainer, key), (trainer, f"{key}+"), (layer, f"trainer.{key}")):
                value = holder.pop(name, None)
                added = value if isinstance(value, list) else [value] if isinstance(value, dict | str) else []
                entries[:] = [each for each in entries if _class_name(each) not in map(_class_name, added)] + added
    return stacked
