"""Turns Ctrl-C and SIGTERM into a checkpoint and a clean exit."""

import logging
import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from selftaught import loop
from selftaught.protocols import KeepsRun

log = logging.getLogger(__name__)


class Preempted(SystemExit):
    """A signal stopped the run, which has been saved."""


class Preemption(Callback):
    """On SIGINT or SIGTERM to any rank, all ranks finish the same step, save, and exit with 128 + the signal.

    A second Ctrl-C stops at once, without saving. Outside a `RunDirectory` the checkpoint is `preempted.ckpt` in the
    Trainer's `default_root_dir`.
    """

    def __init__(self) -> None:
        self._received = 0
        self._received_at = 0.0
        self._agreed = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._received = self._agreed = 0

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # These replace Lightning's handler, which broadcasts in mid-step. Its teardown puts the originals back.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._note)
            signal.signal(signal.SIGTERM, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._received:
            self._received, self._received_at = number, time.monotonic()
        # Wrappers such as `timeout` deliver one signal twice in quick succession.
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 1:
            raise KeyboardInterrupt

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if not loop.ends_step(trainer):
            return
        self._agreed = int(loop.gather(trainer, torch.tensor([self._received])).max())
        if not self._agreed:
            return
        if trainer.is_global_zero:
            log.warning("%s: saving step %d and stopping.", signal.Signals(self._agreed).name, trainer.global_step)
        trainer.should_stop = True
        if not any(isinstance(callback, KeepsRun) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            trainer.save_checkpoint(Path(trainer.default_root_dir) / "preempted.ckpt", weights_only=False)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._agreed:
            # Lightning answers a child's non-zero status by killing its parent, whose status is the one that counts.
            raise Preempted(128 + self._agreed if trainer.local_rank == 0 else 0)
