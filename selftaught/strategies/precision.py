"""`bf16-true` for a pretrained model, whose updates are mostly too small to change a bfloat16 weight."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision

from selftaught.errors import UserError


class _Unconverted(MixedPrecision):
    """Passes run in bfloat16, and the module chooses its weights' types.

    Lightning's own would also round the rotary frequencies, and a batch's advantages and old log-probabilities.
    """

    def __init__(self, device: str) -> None:
        super().__init__("bf16-mixed", device)
        self.precision = "bf16-true"

    def autocast_context_manager(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, cache_enabled=False)


def keep_float32(trainer: Trainer) -> None:
    """Stop the Trainer from converting the module's weights and batches to 16 bits."""
    if trainer.precision == "16-true":
        raise UserError("AdamW cannot train float16 weights. Set the precision to bf16-true, bf16-mixed or 16-mixed.")
    if isinstance(trainer.precision_plugin, HalfPrecision):
        trainer.strategy.precision_plugin = _Unconverted(trainer.strategy.root_device.type)
