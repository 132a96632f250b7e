"""LightningModules, which turn a batch of experience into a loss."""

from selftaught.lightning_modules.language_model import LanguageModel
from selftaught.lightning_modules.ppo import PPO
from selftaught.lightning_modules.reptile import Reptile
from selftaught.lightning_modules.rlvr import RLVR

__all__ = ["PPO", "RLVR", "LanguageModel", "Reptile"]
