"""Logs how fast a run goes and how much memory it takes."""

import resource
import sys
import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from selftaught.run import loop
from selftaught.run.protocols import Counted


class Throughput(Callback):
    """Logs rates since the previous row, without the time spent validating, and the largest rank's peak memory.

    The rates are `throughput/steps_per_second` and one for each unit that the DataModule counts in its `consumed`
    mapping, such as `throughput/tokens_per_second`. `throughput/peak_memory_mib` is resident host memory;
    `throughput/peak_device_memory_mib` joins it on CUDA.
    """

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._since = self._validation_began = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._counts, self._since = _counts(trainer), time.perf_counter()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation_began = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since += time.perf_counter() - self._validation_began

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if not (loop.ends_step(trainer) and loop.metrics_are_due(trainer)):
            return
        memory = _peak_memory(pl_module.device)
        peaks = loop.gather(trainer, torch.tensor(list(memory.values()))).amax(dim=0).tolist()
        counts, now = _counts(trainer), time.perf_counter()
        rates = {
            f"{unit}_per_second": (count - self._counts.get(unit, 0)) / (now - self._since)
            for unit, count in counts.items()
        }
        if loop.step_is_logged(trainer):
            self._counts, self._since = counts, now
        metrics = rates | dict(zip(memory, peaks, strict=True))
        loop.log_row(trainer, {f"throughput/{name}": value for name, value in metrics.items()})


def _counts(trainer: Trainer) -> dict[str, int]:
    data = trainer.datamodule  # type: ignore[attr-defined]
    return {"steps": trainer.global_step, **(data.consumed if isinstance(data, Counted) else {})}


def _peak_memory(device: torch.device) -> dict[str, float]:
    unit = 1 if sys.platform == "darwin" else 1024
    memory = {"peak_memory_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20}
    if device.type == "cuda":
        memory["peak_device_memory_mib"] = torch.cuda.max_memory_allocated(device) / 2**20
    return memory
