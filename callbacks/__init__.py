"""Callbacks. Those about episodes need a DataModule that plays them; the rest work on any LightningModule."""

from selftaught.callbacks.best_checkpoint import BestCheckpoint
from selftaught.callbacks.divergence import DivergenceGuard
from selftaught.callbacks.episode_gif import EpisodeGif
from selftaught.callbacks.evaluation import Evaluation
from selftaught.callbacks.info_means import InfoMeans
from selftaught.callbacks.preemption import Preemption
from selftaught.callbacks.progress import Progress
from selftaught.callbacks.throughput import Throughput
from selftaught.callbacks.tracking import Tracking

__all__ = [
    "BestCheckpoint",
    "DivergenceGuard",
    "EpisodeGif",
    "Evaluation",
    "InfoMeans",
    "Preemption",
    "Progress",
    "Throughput",
    "Tracking",
]
