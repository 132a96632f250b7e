"""Shows a run's progress and time left, on a terminal or in a log file."""

import time
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from selftaught.machine.console import Meter
from selftaught.run.protocols import Budgeted

_REFRESH_SECONDS = 0.2


class Progress(ProgressBar):
    """Follows the DataModule's budget where it has one, and shows what the module logs with `prog_bar=True`."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._shown_at = 0.0
        self._activity = ""
        self._meter: Meter | None = None
        self._stack = ExitStack()

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def _open(self, title: str, start: float) -> None:
        if self._enabled:
            self._meter = self._stack.enter_context(Meter(title, start))

    def _close(self, *args: Any, **kwargs: Any) -> None:
        self._stack.close()
        self._meter = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open("Training", _done(trainer) or 0.0)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if self._meter and (now := time.monotonic()) - self._shown_at > _REFRESH_SECONDS:
            self._shown_at = now
            metrics = (f"{name} {value:.4g}" for name, value in trainer.progress_bar_metrics.items())
            parts = [self._activity, f"step {trainer.global_step}", *metrics]
            self._meter.update(_done(trainer), "  ".join(filter(None, parts)))

    def show_activity(self, activity: str, share: float | None) -> None:
        new, self._activity = activity != self._activity, activity
        if self._meter and (new or time.monotonic() - self._shown_at > _REFRESH_SECONDS):
            self._shown_at = time.monotonic()
            detail = activity if share is None else f"{activity} ({share:.0%} sampled)"
            self._meter.update(_done(self.trainer) if self.trainer.state.fn == "fit" else None, detail, at_once=new)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open("Testing", 0.0)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open("Predicting", 0.0)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            self._open("Validating", 0.0)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            self._close()

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._meter and (trainer.testing or trainer.sanity_checking):
            batches = trainer.num_test_batches if trainer.testing else trainer.num_sanity_val_batches
            self._meter.update((batch_idx + 1) / batches[dataloader_idx])

    on_validation_batch_end = on_test_batch_end
    on_train_end = on_test_end = on_predict_end = on_exception = _close


def _done(trainer: Trainer) -> float | None:
    """The share of the run behind us, by whichever limit ends it first."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    shares = [trainer.global_step / trainer.max_steps] if trainer.max_steps > 0 else []
    if isinstance(data, Budgeted):
        shares += [] if data.progress is None else [data.progress]
    elif trainer.max_epochs is not None and trainer.max_epochs > 0:
        shares.append((trainer.fit_loop.total_batch_idx + 1) / (trainer.max_epochs * trainer.num_training_batches))
    return max(shares, default=None)
