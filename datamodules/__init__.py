"""DataModules, which produce experience."""

from selftaught.datamodules.curriculum import Curriculum
from selftaught.datamodules.experience import Experience
from selftaught.datamodules.rollouts import Rollouts
from selftaught.datamodules.self_play import SelfPlay

__all__ = ["Curriculum", "Experience", "Rollouts", "SelfPlay"]
