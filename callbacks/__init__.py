"""Callbacks that work on any LightningModule."""

from selftaught.callbacks.divergence import DivergenceGuard
from selftaught.callbacks.preemption import Preemption
from selftaught.callbacks.progress import Progress
from selftaught.callbacks.throughput import Throughput

__all__ = ["DivergenceGuard", "Preemption", "Progress", "Throughput"]
