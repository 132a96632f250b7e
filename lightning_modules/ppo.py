"""Proximal policy optimisation with action masks. One minibatch is one Lightning batch.

The loss is sb3-contrib's `MaskablePPO`'s. Two things differ around it: advantages are normalised once for each rollout
by default, over all ranks; and the minibatch that passes the KL limit is still applied before the rollout is dropped.
"""

import torch

from selftaught.lightning_modules.policy_module import PolicyModule
from selftaught.rl.evaluation import Episodes
from selftaught.rl.networks import Architecture
from selftaught.rl.objective import Minibatch, Objective
from selftaught.rl.protocols import RolloutSource
from selftaught.run import loop


class PPO(PolicyModule):
    """An actor and a critic, trained on the rollouts that they produce. Clip gradients with the Trainer.

    Args:
        network: `MLP`, `StableBaselines`, Block Blast's `Afterstate` or `Convolutional`, or an `Architecture` of your
            own. Null is `init_from`'s, or `MLP`.
        lr: Adam's learning rate at the start.
        final_lr_ratio: The rate falls linearly to this share of `lr` as the budget is spent. 1 keeps it constant.
        clip_range: How far from 1 a probability ratio still earns anything.
        value_clip_range: How far a value may move from the rollout's. Null does not clip.
        entropy_coefficient: The weight of the entropy bonus.
        value_coefficient: The weight of the critic's mean squared error.
        normalize_observations: Standardise Box observations, except images, by running statistics.
        init_from: A checkpoint, a run directory or a Stable-Baselines3 `.zip`, whose weights start a new run.
        compile: Run the network's training passes through `torch.compile`, which needs a C++ compiler on a CPU.
    """

    CHECKPOINT_KEY, BATCH, FED_BY = "ppo", Minibatch, "Rollouts"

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
        compile: bool = False,
    ) -> None:
        super().__init__(network, lr, final_lr_ratio, normalize_observations, init_from, compile)
        self.objective = Objective(clip_range, value_clip_range, entropy_coefficient, value_coefficient)

    def training_step(self, batch: Minibatch, batch_idx: int) -> torch.Tensor:
        source: RolloutSource = self.source
        trainer = self.trainer
        lr = self._set_rate(source.budget_spent)
        loss = self.objective(self.policy, batch)
        source.feed_back(None if source.target_kl is None else loss.approx_kl)
        if loop.ends_step(trainer) and loop.metrics_are_due(trainer):
            self._log_step({f"train/{name}": value for name, value in self.objective.diagnostics(loss).items()})
            loop.log_row(trainer, {"train/lr": lr})
        return loss.total

    def configure_optimizers(self) -> torch.optim.Optimizer:
        fused = loop.can_fuse_optimizer(self.trainer)
        return torch.optim.Adam(self.policy.parameters(), self.lr, eps=1e-5, fused=fused)

    def validation_step(self, batch: Episodes, batch_idx: int) -> None:
        loop.log_results(self, batch.summary())
