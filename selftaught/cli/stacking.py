"""How config layers and flags combine, where jsonargparse alone would surprise."""

import copy
import inspect
import re
from typing import Any

import yaml

from selftaught.cli import data_settings
from selftaught.cli.classes import find_class
from selftaught.cli.configs import SECTIONS, Dotted, Layer, nested
from selftaught.errors import UserError
from selftaught.files.class_paths import describe
from selftaught.files.scalars import bare
from selftaught.files.yaml_files import Blank, dump_yaml, load_settings

_ADDITIVE, _PARTS = ("callbacks", "logger"), ("model", "data")


def as_arguments(layers: list[Layer], flags: list[str]) -> list[str]:
    """The command line for jsonargparse: each layer in turn, and then the flags, which therefore win."""
    classes: dict[str, str] = {}
    layers = [nested(copy.deepcopy(layer)) for layer in layers]
    arguments = []
    groups: dict[str, Layer] = {key: {} for key in SECTIONS}
    for layer in [*layers, {"trainer": _stack_additions(layers)}]:
        layer.pop("throughput", None)
        data_settings.tidy_layer(layer, _data_class(classes, layer))
        arguments += (changes := _class_changes(layer, "", classes))
        replaced = tuple(f"{flag.removeprefix('--').partition(':')[0]}." for flag in changes)
        groups = {key: value for key, value in groups.items() if not key.startswith(replaced)}
        if layer := _without_blanks(layer, "", classes, groups):
            arguments.append(f"--config={dump_yaml(layer)}")
    pending = flags[::-1]
    while pending:
        name, equals, value = (flag := pending.pop()).partition("=")
        if not name.startswith("--") or not (equals or (pending and not pending[-1].startswith("--"))):
            arguments.append(flag)
        else:
            arguments.append(_flag(name, value if equals else pending.pop(), classes))
    return arguments


def _flag(name: str, value: str, classes: dict[str, str]) -> str:
    if name.startswith("--data."):
        name, value = data_settings.tidy_flag(name, value, _data_class(classes, {}))
    key = name.removeprefix("--").replace(".init_args", "")
    if _takes_text(key, value, classes):  # as a flag, `f(x): # y` would be read as YAML
        return "--config=" + yaml.safe_dump(_nested(key, value), default_style='"')
    meant = value
    try:
        if key in classes or re.match(r"\s*[\[{]|[\w.]+:\s", value):
            meant = load_settings(value, name)
    except UserError as error:  # what is no YAML at all may be text, as `{run_dir}/store` is
        if key in classes or not isinstance(error.__cause__, yaml.YAMLError):
            raise
    if key.removeprefix("trainer.") in _ADDITIVE and value.lower() not in ("true", "false", "null"):
        return f"{name}+={value}"
    if (key in classes or key in _PARTS) and _is_new_class(key, meant, classes):
        return f"{name}:discard={value}"
    return f"{name}={value}"


def _data_class(classes: dict[str, str], layer: Layer) -> type | None:
    data = layer.get("data")
    path = (data.get("class_path") if isinstance(data, dict) else None) or classes.get("data")
    return find_class(path) if isinstance(path, str) else None


def _without_blanks(layer: Layer, key: str, classes: dict[str, str], groups: dict[str, Layer]) -> Layer:
    """A group of settings with nothing in it, as when its lines are commented out, leaves the earlier ones alone.

    `groups` gathers the latest mapping that the layers have given each key.
    """
    kept: Layer = {}
    for name, value in layer.items():
        inner = key if name == "init_args" else f"{key}.{name}".lstrip(".")
        if isinstance(value, dict) and value:
            if isinstance(value, Dotted) and inner not in (*SECTIONS, *classes):
                value = groups.get(inner, {}) | value
            groups[inner] = value
            if value := _without_blanks(value, inner, classes, groups):
                kept[name] = value
        elif inner in SECTIONS and (value is None or value == {}):
            continue
        elif not isinstance(value, Blank):
            kept[name] = value
        elif name == "class_path" or not (inner in groups or inner in classes or _is_group(inner, classes)):
            kept[name] = None
    return kept


def _is_group(key: str, classes: dict[str, str]) -> bool:
    """Whether its default is an object with settings of its own."""
    default = getattr(_parameter(key, classes), "default", None)
    return default is not inspect.Parameter.empty and isinstance(describe(default), dict)


def _parameter(key: str, classes: dict[str, str]) -> inspect.Parameter | None:
    owner, _, name = key.rpartition(".")
    kind = find_class(classes[owner]) if owner in classes else None
    return inspect.signature(kind).parameters.get(name) if kind else None


def _takes_text(key: str, value: str, classes: dict[str, str]) -> bool:
    wanted = getattr(_parameter(key, classes), "annotation", None)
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
    Null or false takes the earlier ones away, as it does in a flag.
    """
    stacked: dict[str, list[Any]] = {key: [] for key in _ADDITIVE}
    for layer in layers:
        trainer = layer["trainer"] if isinstance(layer.get("trainer"), dict) else {}
        for key, entries in stacked.items():
            for value in (bare(trainer.pop(name)) for name in (key, f"{key}+") if name in trainer):
                if value is None or value is False:
                    entries.clear()
                elif not isinstance(value, list | dict | str | bool):
                    raise UserError(f"trainer.{key} is {value}; give a class or a list of classes.")
                added = value if isinstance(value, list) else [value] if value and value is not True else []
                entries[:] = [each for each in entries if _class_name(each) not in map(_class_name, added)] + added
    return stacked
