"""A run's settings, which its checkpoints and its `config.yaml` hold, and those that may differ when it resumes."""

import copy
import logging
import os
import pkgutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from selftaught.errors import UserError
from selftaught.files.storage import write_atomically
from selftaught.files.yaml_files import flatten, read_yaml
from selftaught.run.checkpoints import HEADER, CheckpointFolder

log = logging.getLogger(__name__)
Layer = dict[str, Any]
FILE = "config.yaml"
_FIXED_IN_TRAINER = (
    "accumulate_grad_batches",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "limit_train_batches",
    "overfit_batches",
    "precision",
)


def make_paths_absolute(section: Layer, keys: tuple[str, ...]) -> None:
    """So that a run can be tested or resumed from any working directory."""
    for key in keys:
        holder: Any = section
        *parents, name = key.split(".")
        for parent in parents:
            holder = inner if isinstance(inner := holder.get("init_args", {}).get(parent), dict) else {}
        holder = holder.get("init_args", {})
        if isinstance(holder.get(name), str) and os.path.exists(path := os.path.expanduser(holder[name])):
            holder[name] = os.path.abspath(path)


def with_absolute_paths(settings: Layer, parts: dict[str, Any]) -> Layer:
    """`parts` are the module and the DataModule, under their keys."""
    settings = copy.deepcopy(settings)
    for key, part in parts.items():
        make_paths_absolute(settings.get(key) or {}, getattr(part, "PATHS", ()))
    return settings


def _same(saved: Any, given: Any) -> bool:
    """A path was stored in full, and may since have gone. One of our classes may have two import paths."""
    if saved != given and all(isinstance(each, str) and each.startswith("selftaught.") for each in (saved, given)):
        with suppress(ImportError, AttributeError, ValueError):
            return pkgutil.resolve_name(saved) is pkgutil.resolve_name(given)
    return saved == given or (isinstance(given, str) and saved == os.path.abspath(given))


def fixed(settings: Layer, changeable: set[str]) -> dict[str, Any]:
    """The settings that decide what a run learns, and so cannot change in its middle."""
    others = {"seed_everything", *(f"trainer.{name}" for name in _FIXED_IN_TRAINER)}
    return {
        key: value
        for key, value in flatten(settings).items()
        if key in others or (key.partition(".")[0] in ("model", "data") and key not in changeable)
    }


def differences(saved: Layer, current: Layer, parts: dict[str, Any]) -> str:
    """A line for each. A setting that only one side has, because a release added it, is not compared."""
    changeable = {f"{key}.{name}" for key, part in parts.items() for name in getattr(part, "CHANGEABLE", ())}
    before, after = flatten(saved), fixed(current, changeable)
    return "".join(
        f"\n  {key} was {before[key]!r} and is now {after[key]!r}"
        for key in sorted(before.keys() & after.keys())
        if not _same(before[key], after[key])
    )


def run_dir_of(checkpoint: Path) -> Path | None:
    folders = checkpoint.absolute().parents
    return next((each for each in folders if (each / FILE).is_file() and CheckpointFolder(each).path.is_dir()), None)


def in_file(run_dir: Path) -> Layer | None:
    """None if `config.yaml` is missing, or is some other program's."""
    saved = read_yaml(run_dir / FILE) if (run_dir / FILE).is_file() else None
    ours = isinstance(saved, dict) and isinstance(saved.get("model"), dict) and "class_path" in saved["model"]
    return saved if ours else None


def stored(checkpoint: dict[str, Any], path: Path) -> Layer | None:
    """The settings that the checkpoint at `path` holds or, if it holds none, those of the run that it lies in."""
    if own := checkpoint.get(HEADER, {}).get("settings"):
        return copy.deepcopy(own)
    return in_file(run_dir) if (run_dir := run_dir_of(path)) else None


def save(settings: Layer, run_dir: Path) -> None:
    try:
        foreign = (run_dir / FILE).exists() and in_file(run_dir) is None
    except UserError:
        foreign = True
    if foreign:
        log.warning(
            "%s does not hold a run's settings, so it stays as it is. The checkpoints have them.", run_dir / FILE
        )
    else:
        write_atomically(run_dir / FILE, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
