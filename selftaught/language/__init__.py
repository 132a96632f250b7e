"""The curriculum language model's parts, in plain Python, NumPy and PyTorch."""

from selftaught.language.networks.base import Architecture, Network, Output
from selftaught.language.networks.decoder import Decoder
from selftaught.language.networks.pampar import Pampar
from selftaught.language.networks.pretrained import Pretrained
from selftaught.language.replay import ParetoReplay
from selftaught.language.reservoir import ReservoirReplay
from selftaught.sampling import Curiosity, LearningProgress, Proportional, Sampler, Uniform

__all__ = [
    "Architecture",
    "Curiosity",
    "Decoder",
    "LearningProgress",
    "Network",
    "Output",
    "Pampar",
    "ParetoReplay",
    "Pretrained",
    "Proportional",
    "ReservoirReplay",
    "Sampler",
    "Uniform",
]
