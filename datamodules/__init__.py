"""DataModules, which produce experience."""

from selftaught.datamodules.curriculum import Curriculum
from selftaught.datamodules.experience import Experience
from selftaught.datamodules.rollouts import Rollouts

__all__ = ["Curriculum", "Experience", "Rollouts"]
