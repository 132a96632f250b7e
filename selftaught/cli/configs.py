"""Bundled and users' config files: finding, reading and listing them."""

import os
from pathlib import Path
from typing import Any

import yaml

import selftaught.configs
from selftaught.errors import UserError, did_you_mean
from selftaught.files.text import read_text
from selftaught.files.yaml_files import Blank, load_settings

Layer = dict[str, Any]
SECTIONS = ("model", "data", "trainer", "checkpoint")
_OF_A_CLASS = ("class_path", "init_args", "dict_kwargs", "prior_init_args", "$schema")
_TEMPLATES = {"slurm": "slurm.sbatch", "slurm-vllm": "vllm.sbatch", "sweep": "sweep.yml"}


class Dotted(dict):
    """Entries that came from dotted keys. As in a flag, they add to a mapping where braces would replace it."""


yaml.SafeDumper.add_representer(Dotted, yaml.SafeDumper.represent_dict)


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
    layer = load_settings(read_text(path), str(path))
    if layer is not None and not isinstance(layer, dict):
        raise UserError(f"{path} must hold settings under keys such as `model`, `data` and `trainer`.")
    return nested(layer or {})


def nested(layer: Layer, settings: bool = True) -> Layer:
    """The same settings in the one notation of which the parser loses nothing: no dots, and `init_args` around all of a
    class's arguments or none. A mapping that is a setting's value stays as it is."""
    tidy: Layer = {}
    for key, value in layer.items():
        if settings and isinstance(key, str) and "." in key:
            key, rest = key.split(".", 1)
            value = Dotted(nested({rest: value}))
        elif isinstance(value, dict) and value:
            value = nested(value, (settings and key in (*SECTIONS, "init_args")) or _names_a_class(value))
        elif isinstance(value, list):
            value = [nested(each) if _names_a_class(each) else each for each in value]
        tidy[key] = _joined(tidy[key], value) if key in tidy else value
    tidy = _wrapped(tidy) if settings else tidy
    return Dotted(tidy) if isinstance(layer, Dotted) else tidy


def _names_a_class(value: Any) -> bool:
    return isinstance(value, dict) and ("class_path" in value or "init_args" in value)


def _wrapped(value: Layer) -> Layer:
    if not _names_a_class(value):
        return value
    own = {key: each for key, each in value.items() if key in _OF_A_CLASS and each is not None and each != {}}
    if loose := {key: each for key, each in value.items() if key not in _OF_A_CLASS}:
        own["init_args"] = _joined(own.get("init_args", {}), loose)
    return {"class_path": None} | own if "class_path" in value else own


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, Blank) or isinstance(second, Blank):
        return second if isinstance(first, Blank) else first
    first, second = ({"class_path": each} if isinstance(each, str) else each for each in (first, second))
    if not (isinstance(first, dict) and isinstance(second, dict)):
        raise UserError(f"One setting is given both as {first} and as {second}. Give it once.")
    both = _wrapped(first | {key: _joined(first[key], each) if key in first else each for key, each in second.items()})
    return Dotted(both) if isinstance(first, Dotted) and isinstance(second, Dotted) else both


def describe(names: list[str]) -> str:
    """The named configs in full or, without names, one line on each bundled one: its opening comment."""
    if names and names[0] not in ("-h", "--help"):
        folder = Path(selftaught.configs.__file__).parent
        paths = (folder / _TEMPLATES[name] if name in _TEMPLATES else find(name) for name in names)
        return "\n".join(map(read_text, paths)).rstrip()
    sections: dict[str, list[str]] = {"Recipes": [], "Overlays, to add after a recipe": []}
    recipes, overlays = sections.values()
    for name, path in bundled().items():
        summary = read_text(path).partition("\n")[0].removeprefix("# ")
        (recipes if "data" in read(path) else overlays).append(f"  {name:<24}{summary}")
    listing = "\n\n".join("\n".join([f"{title}:", *lines]) for title, lines in sections.items())
    return (
        f"{listing}\n\n`selftaught configs slurm` prints an sbatch script, `slurm-vllm` one that also starts vLLM, "
        "and `sweep` a W&B sweep."
    )
