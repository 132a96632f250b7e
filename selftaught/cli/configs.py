"""Bundled and users' config files: finding, reading and listing them."""

import os
from pathlib import Path
from typing import Any

import yaml

import selftaught.configs
from selftaught.errors import UserError, did_you_mean
from selftaught.text_files import read_text

Layer = dict[str, Any]
_VALUE_LIMIT = 100_000
_DEPTH_LIMIT = 50


def bundled() -> dict[str, Path]:
    paths = Path(selftaught.configs.__file__).parent.glob("*.yaml")
    return dict(sorted((path.stem, path) for path in paths))


def find(name: str) -> Path:
    """A bundled config by its name, or any other by its path."""
    if name in bundled():
        return bundled()[name]
    if os.path.isfile(path := Path(name).expanduser()):
        return path
    hint = did_you_mean(path.stem, bundled()) or "`selftaught configs` lists the bundled ones."
    raise UserError(f"The config {name!r} is neither a file nor a bundled name. {hint}")


def read(path: Path) -> Layer:
    try:
        layer = yaml.safe_load(read_text(path))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: invalid YAML ({error.problem}).") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML, or is nested too deeply.") from error
    if layer is not None and not isinstance(layer, dict):
        raise UserError(f"{path} must hold settings under keys such as `model`, `data` and `trainer`.")
    _check_size(layer, path)
    return layer or {}


def _check_size(layer: Any, path: Path) -> None:
    """YAML's aliases let a short file stand for a vast or endless one."""
    pending = [(layer, 0)]
    for _ in range(_VALUE_LIMIT):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > _DEPTH_LIMIT:
            break
        if isinstance(value, dict | list):
            pending += [(each, depth + 1) for each in (value.values() if isinstance(value, dict) else value)]
    raise UserError(f"{path} is too large: the limits are {_VALUE_LIMIT:,} values and {_DEPTH_LIMIT} levels.")


def describe(names: list[str]) -> str:
    """The named configs in full or, without names, one line on each bundled one: its opening comment."""
    if names and names[0] not in ("-h", "--help"):
        return "\n".join(read_text(find(name)) for name in names).rstrip()
    sections: dict[str, list[str]] = {"Recipes": [], "Overlays, to add after a recipe": []}
    recipes, overlays = sections.values()
    for name, path in bundled().items():
        summary = read_text(path).partition("\n")[0].removeprefix("# ")
        (recipes if "model" in read(path) else overlays).append(f"  {name:<24}{summary}")
    return "\n\n".join("\n".join([f"{title}:", *lines]) for title, lines in sections.items())
