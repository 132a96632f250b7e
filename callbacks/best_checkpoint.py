"""Keeps the checkpoint that validates best."""

import math
import os
from pathlib import Path
from typing import Literal

from lightning.pytorch import Callback, LightningModule, Trainer


class BestCheckpoint(Callback):
    """Saves `checkpoints/best.ckpt` at each validation that is the best so far.

    Args:
        monitor: The figure of validation to go by.
        mode: Whether the highest figure is the best, or the lowest.
    """

    def __init__(self, monitor: str = "val/reward", mode: Literal["max", "min"] = "max") -> None:
        self.monitor, self.mode = monitor, mode
        self.best = -math.inf

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self.monitor in trainer.callback_metrics:
            value = float(trainer.callback_metrics[self.monitor]) * (1 if self.mode == "max" else -1)
            if value >= self.best:
                self.best, folder = value, Path(trainer.default_root_dir) / "checkpoints"
                trainer.save_checkpoint(folder / "best.partial", weights_only=False)
                if trainer.is_global_zero:
                    os.replace(folder / "best.partial", folder / "best.ckpt")
