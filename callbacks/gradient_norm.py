"""Logs the norm of each logged step's gradient, before any clipping."""

import math
from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch.optim import Optimizer

from selftaught.run import loop

NAME = "train/grad_norm"


class GradientNorm(Callback):
    """The 2-norm of the whole gradient, over all accumulated batches, ranks and optimisers.

    `DivergenceGuard` extends it, since each further callback costs time in every hook of every step.
    """

    def __init__(self) -> None:
        self._after_backward: dict[int, float | None] = {}
        self._stepped: dict[int, float | None] = {}
        """By the optimiser's id."""
        self._name_is_taken = False

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A module that steps its own optimisers clips before it does so."""
        if not pl_module.automatic_optimization and loop.metrics_are_due(trainer):
            self._after_backward = {id(each): _norm(trainer, each, scaled=True) for each in trainer.optimizers}

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        # L-BFGS comes here several times in a step.
        if (key := id(optimizer)) not in self._stepped and loop.metrics_are_due(trainer):
            scaled = getattr(optimizer, "_step_supports_amp_scaling", False)  # a fused one unscales as it steps
            measured = self._after_backward
            self._stepped[key] = measured[key] if key in measured else _norm(trainer, optimizer, scaled)

    def _log_norm(self, trainer: Trainer) -> None:
        """Call it when a step has ended."""
        norms, self._stepped, self._after_backward = list(self._stepped.values()), {}, {}
        if not norms:
            return
        if isinstance(trainer.strategy, DeepSpeedStrategy):  # which keeps the gradients to itself, and measures them
            norms = [trainer.strategy.deepspeed_engine.get_global_grad_norm()]
        self._name_is_taken |= loop.logged_elsewhere(trainer, NAME)
        if not self._name_is_taken and (known := [float(norm) for norm in norms if norm is not None]):
            loop.log_row(trainer, {NAME: math.hypot(*known)})

    def state_dict(self) -> dict[str, Any]:
        return {"name_is_taken": True} if self._name_is_taken else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._name_is_taken = state_dict["name_is_taken"]


@torch.no_grad()
def _norm(trainer: Trainer, optimizer: Optimizer, scaled: bool) -> float | None:
    """None where there is no gradient, or the strategy hides it. `scaled` is by mixed precision's loss scale."""
    if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy):
        return None
    by_place = defaultdict(list)
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        if (gradient := weight.grad) is not None:
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
            by_place[getattr(values, "device_mesh", values.device)].append(norm)
    totals: list[Any] = [torch.linalg.vector_norm(torch.stack(norms)) for norms in by_place.values()]
    wholes = [float(total.full_tensor() if hasattr(total, "full_tensor") else total) for total in totals]
    scaler = getattr(trainer.precision_plugin, "scaler", None) if scaled else None
    return math.hypot(*wholes) / (scaler.get_scale() if scaler else 1) if wholes else None
