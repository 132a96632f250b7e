"""The learning rate over a run."""

import math
from dataclasses import dataclass
from typing import Literal

from selftaught.errors import UserError, require_at_least, require_fraction

Shape = Literal["constant", "linear", "cosine"]


@dataclass
class Schedule:
    """It has no state, so a resumed or branched run needs none restored."""

    shape: Shape
    warmup_steps: int
    final_lr_ratio: float

    def __post_init__(self) -> None:
        require_at_least(0, warmup_steps=self.warmup_steps)
        require_fraction(final_lr_ratio=self.final_lr_ratio)

    @property
    def varies(self) -> bool:
        return self.shape != "constant" or self.warmup_steps > 0

    def factor(self, step: int, total_steps: int | None, progress: float | None) -> float:
        """The share of the peak rate after `step` steps. A run that has no `total_steps` decays by its `progress`."""
        rising = min(1.0, (step + 1) / self.warmup_steps) if self.warmup_steps else 1.0
        if self.shape == "constant":
            return rising
        if total_steps is not None:
            progress = (step - self.warmup_steps) / max(1, total_steps - self.warmup_steps)
        if progress is None:
            raise UserError(f"lr_schedule {self.shape} needs a run that ends. Set total_steps, or use constant.")
        spent = min(1.0, max(0.0, progress))
        left = 1 - spent if self.shape == "linear" else (1 + math.cos(math.pi * spent)) / 2
        return rising * (self.final_lr_ratio + (1 - self.final_lr_ratio) * left)
