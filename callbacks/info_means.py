"""Logs the numbers that an environment reports in its infos."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from selftaught.callbacks.periodic import episodic_data
from selftaught.run import loop


class InfoMeans(Callback):
    """Logs `info/KEY`: the key's mean over those steps of the latest rollout, on all ranks, that gave it.

    Args:
        keys: Null logs every key whose value is a number.
    """

    def __init__(self, keys: list[str] | None = None) -> None:
        self.keys = keys

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._data = episodic_data(trainer, self)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if loop.ends_step(trainer) and loop.step_is_logged(trainer):
            means = self._data.info_means.items()
            loop.log_row(trainer, {f"info/{key}": mean for key, mean in means if self.keys is None or key in self.keys})
