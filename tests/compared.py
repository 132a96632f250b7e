"""What the runs of `test_compare.py` load by class path."""

import os
from pathlib import Path

from cluster import wait_for
from lightning.pytorch import Callback
from support import Regressor, Walk


class Stroll(Walk):
    def __init__(self, total_steps: int = 12):
        super().__init__(total_steps)

    def test_dataloader(self):
        return self.val_dataloader()


class Scored(Regressor):
    """Its score is `level`. The run whose seed is `fault` fails."""

    def __init__(self, level: float = 1.0, fault: int | None = None):
        super().__init__()
        self.level, self.fault = level, fault

    def on_train_start(self):
        if self.trainer.datamodule.seed == self.fault:
            raise ZeroDivisionError(f"seed {self.fault}")

    def test_step(self, batch, batch_idx):
        self.log_dict({"test/score": self.level, "test/nothing": float("nan")})


class Held(Callback):
    """Keeps a run at step 2 for as long as the file `hold` exists."""

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == 2 and Path("hold").exists():
            Path(f"held-{os.getpid()}").touch()
            wait_for(lambda: not Path("hold").exists(), str)
