"""What the DataModules that hear a loss for each row ask of a module."""

from typing import Any

import torch
from lightning.pytorch import LightningModule

from selftaught.errors import UserError


def how_to_feed_back(module: LightningModule) -> str:
    return (
        f"In {type(module).__name__}.training_step, call self.trainer.datamodule.feed_back(losses) with one loss for "
        "each example."
    )


def one_loss_each(losses: Any, rows: int, origin: str) -> torch.Tensor:
    """`origin` begins the message, as in "feed_back was given"."""
    if not isinstance(losses, torch.Tensor):
        try:
            losses = torch.as_tensor(losses)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(
                f"{origin} a {type(losses).__name__}, where a tensor with one loss for each example is needed."
            ) from None
    if losses.shape != (rows,):
        found, remedy = (
            (f"losses of shape {tuple(losses.shape)}", "Average over the other dimensions only.")
            if losses.ndim
            else ("a scalar", 'Use reduction="none", and take the mean afterwards.')
        )
        raise UserError(f"{origin} {found}, where one loss for each example is needed: shape ({rows},). {remedy}")
    return losses.detach()
