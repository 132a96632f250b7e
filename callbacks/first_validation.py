"""Logs the validation before the first step, which shows what training began from."""

import math

from lightning.pytorch import Callback, LightningModule, Trainer

from selftaught.run import loop


class FirstValidation(Callback):
    """Logs Lightning's sanity check as step 0, if it was a whole validation. `RunDirectory` installs it.

    Lightning hides that check from whatever monitors a figure, restores the generators after it, and skips it on a
    resume.
    """

    def __init__(self) -> None:
        self._figures: dict[str, float] = {}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking and not trainer.global_step and loop.sanity_check_is_whole(trainer):
            self._figures = loop.validation_figures(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The first hook at which `metrics.csv` and the trackers are all open."""
        if self._figures:
            loop.log_start(trainer, self._figures | {"epoch": 0})
        self._leave(trainer)

    def on_train_batch_start(self, trainer: Trainer, *args: object) -> None:
        """A resume within an epoch does not start it again."""
        self._leave(trainer)

    def _leave(self, trainer: Trainer) -> None:
        """Even an idle callback costs time in every hook."""
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]  # type: ignore[attr-defined]
        if trainer.num_sanity_val_steps == math.inf:
            trainer.num_sanity_val_steps = 0  # or each later `fit` would repeat it
