"""Experiment trackers."""

from selftaught.run.trackers import Wandb

Wandb.__module__ = __name__  # the path that a run's config stores
__all__ = ["Wandb"]
