"""A run's directory: its checkpoints, its metrics, and a Trainer that writes to them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from lightning.pytorch.utilities.model_helpers import is_overridden

from selftaught.callbacks import DivergenceGuard, Preemption, Progress, Throughput, Tracking
from selftaught.callbacks.checkpointer import Checkpointer
from selftaught.callbacks.results import Results
from selftaught.callbacks.settings import Settings
from selftaught.errors import UserError, explained, require_at_least
from selftaught.files import class_paths
from selftaught.files.locks import Lock
from selftaught.run import loop, trainer_arguments
from selftaught.run.checkpoints import CheckpointFolder
from selftaught.run.metrics_file import MetricsFile
from selftaught.strategies.base import require_supported

TRAINER_DEFAULTS: dict[str, Any] = {
    # The DataModule ends the run, so epochs neither limit it nor time its validation.
    "max_epochs": -1,
    "check_val_every_n_epoch": None,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}
_LISTS = ("callbacks", "logger")


class RunDirectory:
    """Gives a script the checkpoints, settings, pre-emption and logs of the command line, which then opens the run.

    Example::

        run = RunDirectory("runs/a")
        run.trainer(max_steps=500).fit(module, datamodule, ckpt_path=run.checkpoint())

    Args:
        path: The directory, which is made when training starts.
        every_n_train_steps: Optimiser steps between checkpoints. A run also saves when it pauses or ends.
        keep: How many of the newest checkpoints stay, at least 2. Null keeps all.
    """

    def __init__(self, path: str | Path, every_n_train_steps: int = 200, keep: int | None = 2) -> None:
        require_at_least(1, every_n_train_steps=every_n_train_steps)
        require_at_least(2, keep=keep)
        self.path = Path(path).expanduser()
        self._every_n_train_steps = every_n_train_steps
        self._keep = keep
        self._lock = Lock(self.path / ".lock")

    def checkpoint(self) -> Path | None:
        """The newest checkpoint that opens, or None for a new run."""
        return CheckpointFolder(self.path).newest()

    def trainer(self, **arguments: Any) -> Trainer:
        """A Trainer with these arguments. Its callbacks and loggers are added to the run's own.

        One of our callbacks that you pass, or a subclass of it, takes the place of the default one.
        """
        arguments = trainer_arguments.checked(arguments)
        saving = {"every_n_train_steps": self._every_n_train_steps, "keep": self._keep}
        described = class_paths.describe_arguments(arguments | {key: _as_list(arguments.get(key)) for key in _LISTS})
        given = _as_list(arguments.pop("callbacks", None))
        defaults: list[Callback] = [DivergenceGuard(), Throughput(), Preemption()]
        trackers = _as_list(arguments.pop("logger", None))
        if any(isinstance(each, WandbLogger | TensorBoardLogger) for each in trackers):
            defaults.append(Tracking())
        callbacks = given + [each for each in defaults if not any(isinstance(other, type(each)) for other in given)]
        keys = [each.state_key for each in given if is_overridden("state_dict", each, Callback)]
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise UserError(f"The callback {twice} is given twice. To change a recipe's, name it in a config file.")
        callbacks.sort(key=lambda callback: not isinstance(callback, DivergenceGuard))  # before any that may save
        if arguments.get("enable_progress_bar") is not False and not any(isinstance(c, ProgressBar) for c in given):
            callbacks.append(Progress())
        if arguments.get("enable_checkpointing") is False:
            raise UserError("A run directory always saves. Raise every_n_train_steps instead of enable_checkpointing.")
        metrics = MetricsFile(self.path / "metrics.csv")
        callbacks += [
            _Claim(self),
            Settings(self.path, {"trainer": described, "checkpoint": saving}),
            Results(self.path / "test.json"),
            Checkpointer(metrics, self._every_n_train_steps, self._keep),
        ]
        if arguments.get("default_root_dir") is not None:
            raise UserError("The run directory is the Trainer's default_root_dir; set run_dir instead.")
        arguments = TRAINER_DEFAULTS | arguments | {"default_root_dir": self.path}
        if isinstance(arguments.get("val_check_interval"), float) and arguments["check_val_every_n_epoch"] is None:
            arguments["check_val_every_n_epoch"] = 1  # Lightning takes a fraction only of an epoch
        trainer = Trainer(callbacks=callbacks, logger=[metrics, *trackers], **arguments)
        loop.require_stoppable(trainer)
        require_supported(trainer)
        if loop.trains_in_copies(trainer):
            raise UserError("Strategies that spawn or fork cannot save on a signal or hold a run's lock. Use ddp.")
        return trainer

    def claim(self) -> None:
        """Make the directory and hold it until `release` or the end of this process, however that comes."""
        checkpoints = CheckpointFolder(self.path).path
        for name in ("config.yaml", "metrics.csv"):
            if (self.path / name).exists() and not checkpoints.is_dir():
                raise UserError(f"{self.path} is not a run directory, and its {name} would be lost. Choose another.")
        with explained(f"Cannot use {self.path} as a run directory"):
            checkpoints.mkdir(parents=True, exist_ok=True)
            if not self._lock.acquire(seconds=2):
                raise UserError(f"Another job is training in {self.path}. Stop it, or choose another directory.")

    def release(self) -> None:
        self._lock.release()


class _Claim(Callback):
    def __init__(self, run: RunDirectory) -> None:
        self.run = run

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.is_global_zero:
            self.run.claim()

    def on_fit_end(self, *args: Any, **kwargs: Any) -> None:
        self.run.release()

    on_exception = on_fit_end


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, Iterable) else [value]
