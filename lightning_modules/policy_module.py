"""What PPO and Reptile share: a policy that is built for a DataModule's spaces, and stored with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule

from selftaught.errors import UserError, require_at_least, require_fraction
from selftaught.rl import spaces
from selftaught.rl.networks import MLP, Architecture
from selftaught.rl.policy import Policy
from selftaught.run import checkpoints
from selftaught.strategies import shards
from selftaught.strategies.base import require_supported

_KEYS = ("ppo", "reptile")


class PolicyModule(LightningModule):
    CHECKPOINT_KEY: ClassVar[str]
    CHANGEABLE = ("init_from", "network.search_width", "network.search_finalists")
    PATHS = ("init_from",)
    EXPORT_NAME = "policy.zip"

    policy: Policy

    def __init__(
        self,
        network: Architecture | None,
        lr: float,
        final_lr_ratio: float,
        normalize_observations: bool,
        init_from: str | None,
    ) -> None:
        super().__init__()
        require_at_least(0, lr=lr)
        require_fraction(final_lr_ratio=final_lr_ratio)
        self.lr = lr
        self.final_lr_ratio = final_lr_ratio
        self.architecture = network or MLP()
        self.normalize_observations = normalize_observations
        self.init_from = init_from

    def _set_rate(self, budget_spent: float) -> float:
        """A budget may be in environment steps, which a scheduler's count of optimiser steps cannot follow."""
        lr = self.lr * (1 - (1 - self.final_lr_ratio) * budget_spent)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = lr
        return lr

    @contextmanager
    def acting(self) -> Iterator[Policy]:
        training = self.policy.training
        with torch.no_grad(), self.trainer.precision_plugin.forward_context():
            yield self.policy.eval()
        self.policy.train(training)

    def export(self, path: str | Path) -> None:
        """Write a `.zip` for sb3-contrib's `MaskablePPO.load`, or for `PPO.load` if the actions are continuous."""
        from selftaught.rl.archives import write_archive

        if Path(path).exists():
            raise UserError(f"{path} already exists. Remove it, or export to another file.")
        write_archive(self.policy, Path(path))

    @property
    def source(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def configure_model(self) -> None:
        if hasattr(self, "policy") or self._trainer is None:
            return
        require_supported(self.trainer)
        source = self.source
        self.policy = Policy(
            self.architecture, source.observation_space, source.action_space, self.normalize_observations
        )
        if self.init_from is not None and not source.has_checkpoint:
            weights = self._starting_weights(Path(self.init_from).expanduser())
            # Statistics that the source lacks start afresh.
            weights = {k: v for k, v in self.state_dict().items() if k.startswith("policy.normalisers")} | weights
            shards.require_fit(self, weights, f"init_from ({self.init_from})")
            self.load_state_dict(weights)

    def _starting_weights(self, path: Path) -> dict[str, torch.Tensor]:
        if path.suffix == ".zip":
            from selftaught.rl.archives import read_weights

            return {f"policy.{name}": value for name, value in read_weights(path, self.policy).items()}
        checkpoint = checkpoints.load(checkpoints.locate(path))
        checkpoints.section(checkpoint, next((key for key in _KEYS if key in checkpoint), ""), "PPO or Reptile")
        return checkpoint["state_dict"]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.header(checkpoint)
        both = {"observations": self.policy.observation_space, "actions": self.policy.action_space}
        checkpoint[self.CHECKPOINT_KEY] = {name: spaces.describe(space) for name, space in both.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoints.section(checkpoint, self.CHECKPOINT_KEY, type(self).__name__)
        if not hasattr(self, "policy"):
            observations, actions = spaces.restore(saved["observations"]), spaces.restore(saved["actions"])
            self.policy = Policy(self.architecture, observations, actions, self.normalize_observations)
        shards.require_fit(self, checkpoint["state_dict"], "The checkpoint")
