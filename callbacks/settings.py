"""Keeps a run's settings in its checkpoints and its `config.yaml`, whether a script or the command line started it."""

import inspect
import logging
import os
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from selftaught.files import class_paths
from selftaught.files.yaml_files import flatten
from selftaught.run import checkpoints, settings
from selftaught.run.settings import Layer

log = logging.getLogger(__name__)


class Settings(Callback):
    """`RunDirectory` installs it. The command line sets `parsed`; a script's settings are read from its objects."""

    def __init__(self, run_dir: Path, arguments: Layer) -> None:
        self.run_dir = run_dir
        self.parsed: Layer | None = None
        self._arguments = arguments
        self.trained_with: Layer = {}
        self._before: Layer | None = None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._before = checkpoint.get(checkpoints.HEADER, {}).get("settings")

    def current(self, trainer: Trainer) -> Layer:
        return self.parsed or self._read(settings.parts_of(trainer))

    def changes(self, trainer: Trainer, before: Layer) -> dict[str, tuple[Any, Any]]:
        found = settings.changes(before, self.current(trainer))
        if self.parsed is None and "PL_GLOBAL_SEED" not in os.environ:  # the script has chosen none
            found.pop("seed_everything", None)
        return found

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """By now a resumed run's checkpoint has accepted the settings."""
        self.trained_with = self.current(trainer)
        if not trainer.is_global_zero:
            return
        if self.parsed:
            for logger in trainer.loggers:
                logger.log_hyperparams(flatten(self.parsed))
        elif self._before and (
            changes := settings.differences(self._before, self.trained_with, settings.parts_of(trainer))
        ):
            log.warning("These settings have changed in the middle of the run in %s:%s", self.run_dir, changes)
        settings.save(self.trained_with, self.run_dir)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.trained_with:
            checkpoints.header(checkpoint)["settings"] = self.trained_with

    def _read(self, parts: dict[str, Any]) -> Layer:
        seed = getattr(parts["data"], "seed", None)
        described = {
            key: class_paths.unstored("loaders") if part is None else _describe(part) for key, part in parts.items()
        }
        current = {"seed_everything": seed if isinstance(seed, int) and 0 <= seed < 2**32 else False}
        return settings.as_stored(current | self._arguments | described, parts)


def _describe(part: Any) -> Layer:
    """A module or a DataModule, whoever wrote it."""
    kind = class_paths.class_of(part)
    if isinstance(part, class_paths.Recorded):
        arguments = class_paths.arguments_of(part) or {}
    else:
        parameters = inspect.signature(kind).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        arguments = {name: value for name, value in part.hparams.items() if not name.startswith("_")}
        others = [each.name for each in named if each.name not in arguments]
        arguments |= {name: getattr(part, name, class_paths.unstored(name)) for name in others}
        if others:
            log.warning(
                "%s does not save %s with save_hyperparameters, so %s takes any attributes of those names.",
                *(kind.__name__, ", ".join(others), settings.FILE),
            )
    return {"class_path": class_paths.path_of(kind), "init_args": class_paths.describe_arguments(arguments)}
