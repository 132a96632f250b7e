"""Bundled and users' config files: finding, reading and listing them."""

import os
from pathlib import Path
from typing import Any

import selftaught.configs
from selftaught.errors import UserError, did_you_mean
from selftaught.files.text import read_text
from selftaught.files.yaml_files import read_yaml

Layer = dict[str, Any]
_TEMPLATES = {"slurm": "slurm.sbatch", "sweep": "sweep.yml"}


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
    layer = read_yaml(path)
    if layer is not None and not isinstance(layer, dict):
        raise UserError(f"{path} must hold settings under keys such as `model`, `data` and `trainer`.")
    return layer or {}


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
        (recipes if "model" in read(path) else overlays).append(f"  {name:<24}{summary}")
    listing = "\n\n".join("\n".join([f"{title}:", *lines]) for title, lines in sections.items())
    return (
        f"{listing}\n\n`selftaught configs slurm` prints an sbatch script, and `selftaught configs sweep` a W&B sweep."
    )
