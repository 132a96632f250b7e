"""Running means and variances, for normalising observations, rewards and advantages over all ranks."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

CLIP = 10.0
EPSILON = 1e-8


class Moments(NamedTuple):
    samples: int
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        if not len(values):
            return cls(0, np.zeros(values.shape[1:]), np.zeros(values.shape[1:]))
        return cls(len(values), values.mean(0, dtype=np.float64), values.var(0, dtype=np.float64))

    @classmethod
    def pooled(cls, parts: Iterable["Moments"]) -> "Moments":
        parts = list(parts)
        total = sum(part.samples for part in parts)
        mean = sum(part.samples * part.mean for part in parts) / max(total, 1)
        variance = sum(part.samples * (part.variance + (part.mean - mean) ** 2) for part in parts) / max(total, 1)
        return cls(total, np.asarray(mean), np.asarray(variance))


class Normaliser(nn.Module):
    """Standardises and clips. It is part of the policy, so checkpoints and exports carry it."""

    samples: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("samples", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ((x - self.mean) * (self.variance + EPSILON).rsqrt()).clamp(-CLIP, CLIP)

    def absorb(self, new: Iterable[Moments]) -> None:
        old = Moments(int(self.samples), *(x.cpu().double().numpy() for x in (self.mean, self.variance)))
        for buffer, value in zip((self.samples, self.mean, self.variance), Moments.pooled([old, *new]), strict=True):
            buffer.copy_(torch.as_tensor(value).to(buffer.dtype))
