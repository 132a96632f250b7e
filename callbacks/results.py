"""Keeps the results of `test` in the run directory."""

import json
import math
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from selftaught.files.storage import write_atomically


class Results(Callback):
    """Writes the test metrics and the `step` of the weights as one flat JSON object. `RunDirectory` installs it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._step = 0

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._step = checkpoint["global_step"]

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        numbers = {name: float(value) for name, value in trainer.callback_metrics.items()}
        if trainer.is_global_zero:
            results = {name: number if math.isfinite(number) else None for name, number in numbers.items()}
            results["step"] = self._step
            write_atomically(self.path, json.dumps(results, indent=2, sort_keys=True, ensure_ascii=False) + "\n")
