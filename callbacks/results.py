"""Keeps the results of `test` in the run directory."""

import json
import math
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer

from selftaught.storage import write_atomically


class Results(Callback):
    """Writes the test metrics as one flat JSON object. `RunDirectory` installs it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        numbers = {name: float(value) for name, value in trainer.callback_metrics.items()}
        if trainer.is_global_zero:
            results = {name: number if math.isfinite(number) else None for name, number in numbers.items()}
            write_atomically(self.path, json.dumps(results, indent=2, sort_keys=True, ensure_ascii=False) + "\n")
