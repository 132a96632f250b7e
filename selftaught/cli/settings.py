"""A run's `config.yaml`: what is stored in it, and which settings may differ when the run resumes."""

import os
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer

from selftaught.cli.configs import Layer
from selftaught.errors import UserError
from selftaught.files.storage import write_atomically
from selftaught.files.yaml_files import flatten

FILE = "config.yaml"
_FIXED_IN_TRAINER = (
    "accumulate_grad_batches",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "limit_train_batches",
    "overfit_batches",
    "precision",
)
_ONLY_FOR_TRAINING = ("logger", "strategy", "devices", "num_nodes", "max_steps", "max_time", "limit_val_batches")


def make_paths_absolute(section: Layer, keys: tuple[str, ...]) -> None:
    """So that a run can be tested or resumed from any working directory."""
    for key in keys:
        holder: Any = section
        *parents, name = key.split(".")
        for parent in parents:
            holder = holder.get("init_args", {}).get(parent) or {}
        holder = holder.get("init_args", {})
        if isinstance(holder.get(name), str) and os.path.exists(path := os.path.expanduser(holder[name])):
            holder[name] = os.path.abspath(path)


def _same(saved: Any, given: Any) -> bool:
    """A path was stored in full, and may since have gone."""
    return saved == given or (isinstance(given, str) and saved == os.path.abspath(given))


def fixed(settings: Layer, changeable: set[str]) -> dict[str, Any]:
    """The settings that decide what a run learns, and so cannot change in its middle."""
    others = {"seed_everything", *(f"trainer.{name}" for name in _FIXED_IN_TRAINER)}
    return {
        key: value
        for key, value in flatten(settings).items()
        if key in others or (key.partition(".")[0] in ("model", "data") and key not in changeable)
    }


def require_unchanged(saved: Layer, current: Layer, changeable: set[str], run_dir: Path) -> None:
    """A setting that only one side has, because a release added it or a class changed, is not compared."""
    before, after = flatten(saved), fixed(current, changeable)
    differences = [
        f"\n  {key} was {before[key]!r} and is now {after[key]!r}"
        for key in sorted(before.keys() & after.keys())
        if not _same(before[key], after[key])
    ]
    if differences:
        raise UserError(
            f"These settings cannot change in the middle of the run in {run_dir}:{''.join(differences)}\n"
            "Resume with --run_dir alone, or start a new run directory (--model.init_from keeps the weights)."
        )


def for_resuming(saved: Layer, step: int) -> Layer:
    """The run's settings, without a `max_steps` that it has already paused at."""
    trainer = saved.get("trainer") or {}
    if 0 <= trainer.get("max_steps", -1) <= step:
        del trainer["max_steps"]
    return saved


def for_evaluating(saved: Layer) -> Layer:
    """The run's settings for one process, on whatever hardware is here, with no tracker."""
    trainer = saved.get("trainer") or {}
    for key in _ONLY_FOR_TRAINING + ("accelerator",) * (trainer.get("accelerator") != "cpu"):
        trainer.pop(key, None)
    return saved


def save(settings: Layer, run_dir: Path) -> None:
    write_atomically(run_dir / FILE, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))


class SaveOnStart(Callback):
    """Stores a resumed run's settings once its checkpoint has accepted them, and gives them to the trackers."""

    def __init__(self, settings: Layer, run_dir: Path) -> None:
        self.settings = settings
        self.run_dir = run_dir

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            save(self.settings, self.run_dir)
            for logger in trainer.loggers:
                logger.log_hyperparams(flatten(self.settings))
