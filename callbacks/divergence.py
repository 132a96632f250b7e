"""Stops a run whose loss or weights are no longer finite, before they reach a checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT

from selftaught.callbacks.gradient_norm import GradientNorm
from selftaught.errors import DivergenceError
from selftaught.run import loop
from selftaught.run.checkpoints import CheckpointFolder
from selftaught.run.protocols import KeepsRun
from selftaught.strategies import shards


class DivergenceGuard(GradientNorm):
    """Checks each step's losses and new weights. If any rank's are not finite, all ranks raise `DivergenceError`.

    It also logs `train/grad_norm`, the gradient's norm before clipping, unless the module logs that name itself.
    """

    def __init__(self) -> None:
        super().__init__()
        self._loss_total: torch.Tensor | float = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._weights = list(pl_module.parameters())

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:
            self._loss_total = self._loss_total + loss.detach().float().sum()
        if not loop.ends_step(trainer):
            return
        with torch.no_grad():
            norm = torch.nn.utils.get_total_norm([shards.local(weight) for weight in self._weights]).float()
        figures = torch.stack([torch.as_tensor(self._loss_total, device=norm.device), norm])
        self._loss_total = 0.0
        ranks = loop.gather(trainer, figures).tolist()
        loss_finite, weights_finite = (all(map(math.isfinite, column)) for column in zip(*ranks, strict=True))
        if not (loss_finite and weights_finite):
            raise DivergenceError(
                f"Training diverged at step {trainer.global_step}: "
                f"{'the weights are' if loss_finite else 'the loss is'} not finite. This step was not saved. "
                f"{_last_good(trainer)} A new run with a lower learning rate often helps."
            )
        self._log_norm(trainer)


def _last_good(trainer: Trainer) -> str:
    paths: list[object] = []
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, KeepsRun):
            paths += CheckpointFolder(callback.run_dir).candidates()
        paths += [getattr(callback, "last_model_path", None), getattr(callback, "best_model_path", None)]
    path = next(filter(None, [*paths, trainer.ckpt_path]), None)
    return f"The last good checkpoint is {path}." if path else "There is no earlier checkpoint."
