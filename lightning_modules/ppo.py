"""Proximal policy optimisation with action masks. One minibatch is one Lightning batch.

The loss is sb3-contrib's `MaskablePPO`'s. Two things differ around it: advantages are normalised once for each rollout
by default, over all ranks; and the minibatch that passes the KL limit is still applied before the rollout is dropped.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule

from selftaught import checkpoints, loop
from selftaught.errors import UserError, require_at_least, require_fraction
from selftaught.rl import spaces
from selftaught.rl.evaluation import Episodes
from selftaught.rl.networks import MLP, Architecture
from selftaught.rl.objective import Minibatch, Objective
from selftaught.rl.policy import Policy
from selftaught.rl.protocols import RolloutSource
from selftaught.rl.recording import Recording

CHECKPOINT_KEY = "ppo"


class PPO(LightningModule):
    """An actor and a critic, trained on the rollouts that they produce. Clip gradients with the Trainer.

    Args:
        network: `MLP` (the default), `StableBaselines`, Block Blast's `Afterstate` or `Convolutional`, or an
            `Architecture` of your own.
        lr: Adam's learning rate at the start.
        final_lr_ratio: The rate falls linearly to this share of `lr` as the budget is spent. 1 keeps it constant.
        clip_range: How far from 1 a probability ratio still earns anything.
        value_clip_range: How far a value may move from the rollout's. Null does not clip.
        entropy_coefficient: The weight of the entropy bonus.
        value_coefficient: The weight of the critic's mean squared error.
        normalize_observations: Standardise Box observations, except images, by running statistics.
        init_from: A checkpoint, a run directory or a Stable-Baselines3 `.zip`, whose weights start a new run.
    """

    CHANGEABLE = (
        "init_from",
        "network.search_width",
        "network.search_finalists",
    )
    PATHS = ("init_from",)
    EXPORT_NAME = "policy.zip"

    policy: Policy

    def __init__(
        self,
        network: Architecture | None = None,
        lr: float = 3e-4,
        final_lr_ratio: float = 1.0,
        clip_range: float = 0.2,
        value_clip_range: float | None = None,
        entropy_coefficient: float = 0.0,
        value_coefficient: float = 0.5,
        normalize_observations: bool = False,
        init_from: str | None = None,
    ) -> None:
        super().__init__()
        require_at_least(0, lr=lr)
        require_fraction(final_lr_ratio=final_lr_ratio)
        self.architecture = network or MLP()
        self.lr = lr
        self.final_lr_ratio = final_lr_ratio
        self.objective = Objective(clip_range, value_clip_range, entropy_coefficient, value_coefficient)
        self.normalize_observations = normalize_observations
        self.init_from = init_from

    def training_step(self, batch: Minibatch, batch_idx: int) -> torch.Tensor:
        source, trainer = self.source, self.trainer
        # The budget is in environment steps, which a scheduler's count of optimiser steps cannot follow.
        lr = self.lr * (1 - (1 - self.final_lr_ratio) * source.budget_spent)
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = lr

        loss = self.objective(self.policy, batch)
        source.feed_back(None if source.target_kl is None else loss.approx_kl)
        if loop.ends_step(trainer) and loop.step_is_logged(trainer):
            diagnostics = self.objective.diagnostics(loss)
            means = loop.gather(trainer, torch.stack(list(diagnostics.values()))).mean(0).tolist()
            loop.log_row(trainer, {f"train/{name}": mean for name, mean in zip(diagnostics, means, strict=True)})
            loop.log_row(trainer, {"train/lr": lr})
        return loss.total

    def configure_optimizers(self) -> torch.optim.Optimizer:
        fused = loop.can_fuse_optimizer(self.trainer)
        return torch.optim.Adam(self.policy.parameters(), self.lr, eps=1e-5, fused=fused)

    @contextmanager
    def acting(self) -> Iterator[Policy]:
        training = self.policy.training
        with torch.no_grad(), self.trainer.precision_plugin.forward_context():
            yield self.policy.eval()
        self.policy.train(training)

    def validation_step(self, batch: Episodes, batch_idx: int) -> None:
        stage = "test" if self.trainer.testing else "val"
        results = {f"{stage}/{name}": value for name, value in batch.summary().items()}
        self.log_dict(results, batch_size=1, sync_dist=True, reduce_fx="max")  # all ranks hold all episodes

    def test_step(self, batch: Episodes, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Recording, batch_idx: int) -> str:
        return str(batch)

    def export(self, path: str | Path) -> None:
        """Write a `.zip` for sb3-contrib's `MaskablePPO.load`, or for `PPO.load` if the actions are continuous."""
        from selftaught.rl.archives import write_archive

        if Path(path).exists():
            raise UserError(f"{path} already exists. Remove it, or export to another file.")
        try:
            write_archive(self.policy, Path(path))
        except OSError as error:
            raise UserError(f"Cannot export to {path}: {error.strerror}.") from error

    @property
    def source(self) -> RolloutSource:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not hasattr(data, "action_space"):
            raise UserError("PPO needs a DataModule such as Rollouts, which gives it an environment's spaces.")
        return data

    def configure_model(self) -> None:
        if hasattr(self, "policy") or self._trainer is None:
            return
        source = self.source
        self.policy = Policy(
            self.architecture, source.observation_space, source.action_space, self.normalize_observations
        )
        if self.init_from is not None and not source.has_checkpoint:
            weights = self._starting_weights(Path(self.init_from).expanduser())
            # Statistics that the source lacks start afresh.
            weights = {k: v for k, v in self.state_dict().items() if k.startswith("policy.normalisers")} | weights
            checkpoints.require_fit(self, weights, f"init_from ({self.init_from})")
            self.load_state_dict(weights)

    def _starting_weights(self, path: Path) -> dict[str, torch.Tensor]:
        if path.suffix == ".zip":
            from selftaught.rl.archives import read_weights

            return {f"policy.{name}": value for name, value in read_weights(path, self.policy).items()}
        checkpoint = checkpoints.load(checkpoints.locate(path))
        checkpoints.section(checkpoint, CHECKPOINT_KEY, "PPO")
        return checkpoint["state_dict"]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.header(checkpoint)
        both = {"observations": self.policy.observation_space, "actions": self.policy.action_space}
        checkpoint[CHECKPOINT_KEY] = {name: spaces.describe(space) for name, space in both.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoints.section(checkpoint, CHECKPOINT_KEY, "PPO")
        if not hasattr(self, "policy"):
            observations, actions = spaces.restore(saved["observations"]), spaces.restore(saved["actions"])
            self.policy = Policy(self.architecture, observations, actions, self.normalize_observations)
        checkpoints.require_fit(self, checkpoint["state_dict"], "The checkpoint")
