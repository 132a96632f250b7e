"""Compares each source's gradient with the target's, between two steps, and leaves no trace in training."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from selftaught.datamodules import digests
from selftaught.datamodules.probes import evaluating, example_losses
from selftaught.datamodules.sources import Batches, Collate, Order
from selftaught.errors import UserError
from selftaught.run import loop
from selftaught.sampling import Sampler, Targeted
from selftaught.sampling.targeted import require_target
from selftaught.strategies.base import splits_layers

_TARGET_SHARE = 4  # times a source's examples, since the target's gradient enters every comparison


class Aim:
    """What `Mixture` does with its target."""

    def __init__(self, sources: dict[str, Any], target: Any, collate: Collate | None, batch_size: int) -> None:
        self._train, self._target = sources, target
        self._batches = Batches(sources, collate), Batches({} if target is None else {"target": target}, collate)
        self._batch_size = batch_size

    def require_able(self, trainer: Trainer, sampler: Sampler) -> None:
        require_target(sampler, self._target is not None, "Mixture(target=Dataset)", trainer.is_global_zero)
        if self._target is None or not isinstance(sampler, Targeted):
            return
        if splits_layers(trainer):
            raise UserError(
                "Targeted takes whole gradients of a Mixture's module, which FSDP2 and ZeRO-3 split among the ranks. "
                "Use DDP or ZeRO-2, or give Fixed the weights that a smaller run ends with."
            )
        digest = digests.of_dataset(self._target)
        for name, source in self._train.items():
            if source is self._target or (digest and digest == digests.of_dataset(source)):
                raise UserError(f"target is train[{name!r}], but a target is not trained on. Give it other examples.")

    def steer(self, trainer: Trainer, sampler: Sampler, step: int, rows_in_step: int, seed: int) -> int:
        """Tell `Targeted` how its sources align, if that is due. It gives the number of examples that this took."""
        if not isinstance(sampler, Targeted):
            return 0
        half, aimed_at = sampler.probe_examples // 2, min(len(self._target), _TARGET_SHARE * sampler.probe_examples)
        rows = 2 * half * len(self._train) + aimed_at
        if not sampler._probe_is_due(step, rows / rows_in_step):
            return 0
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(4, step)))
        sampler._observe_alignment(step, self._cosines(trainer, half, aimed_at, rng))
        return rows

    def _cosines(self, trainer: Trainer, half: int, aimed_at: int, rng: np.random.Generator) -> np.ndarray:
        """[sources, 2], for two draws from each source. All ranks call it, and share the sources."""
        sources, target = self._batches
        chosen = rng.choice(len(self._target), aimed_at, replace=False)
        draws = [rng.choice(len(each), (2, half), replace=len(each) < 2 * half) for each in self._train.values()]
        seed, cosines = int(rng.integers(2**62)), torch.zeros(len(draws), 2)
        with evaluating(trainer), torch.enable_grad():
            for part in trainer.lightning_module.modules():
                if isinstance(part, torch.nn.RNNBase):
                    part.train()  # cuDNN has no backward pass otherwise
            aim = self._gradient(trainer, target, 0, chosen, seed)
            for source in range(trainer.global_rank, len(draws), trainer.world_size):
                for half, indices in enumerate(draws[source]):
                    gradient = self._gradient(trainer, sources, source, indices, seed + 1 + 2 * source + half)
                    cosines[source, half] = _cosine(gradient, aim)
        return loop.gather(trainer, cosines).sum(0).double().numpy()

    def _gradient(self, trainer: Trainer, batches: Batches, source: int, indices: np.ndarray, seed: int) -> list[Tensor]:
        """Nothing reaches `.grad`, so no strategy's hook runs and an accumulated gradient stays as it is."""
        module = trainer.lightning_module
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        totals = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
        for first in range(0, len(indices), self._batch_size):
            part = indices[first : first + self._batch_size].tolist()
            losses = example_losses(trainer, batches[Order([source] * len(part), part, seed + (first << 16))], len(part))
            if not (isinstance(losses, Tensor) and losses.requires_grad):
                raise UserError(
                    f"{type(module).__name__}.example_losses returned losses without a gradient, which Targeted needs. "
                    "Leave torch.no_grad and detach out of it."
                )
            for total, gradient in zip(totals, torch.autograd.grad(losses.sum(), weights, allow_unused=True), strict=True):
                if gradient is not None:
                    total += gradient
        return totals


def _cosine(one: list[Tensor], other: list[Tensor]) -> float:
    """Tensors count alike, whatever their gradients' scale, much as they do in Adam's update."""
    cosines = [torch.cosine_similarity(a.flatten(), b.flatten(), 0, 1e-20) for a, b in zip(one, other, strict=True)]
    return float(torch.stack(cosines).mean())
