"""The parts of on-policy reinforcement learning, in plain Python, NumPy and PyTorch."""

from selftaught.rl.adaptation import Adaptation
from selftaught.rl.networks import MLP, Architecture, Network
from selftaught.rl.stable_baselines import StableBaselines

__all__ = ["MLP", "Adaptation", "Architecture", "Network", "StableBaselines"]
