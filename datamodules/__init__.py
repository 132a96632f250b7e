"""DataModules, which produce experience."""

from selftaught.datamodules.curriculum import Curriculum
from selftaught.datamodules.experience import Experience

__all__ = ["Curriculum", "Experience"]
