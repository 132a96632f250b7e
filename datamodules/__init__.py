"""DataModules, which produce experience."""

from selftaught.datamodules.curriculum import Curriculum
from selftaught.datamodules.experience import Experience
from selftaught.datamodules.meta_tasks import MetaTasks
from selftaught.datamodules.mixture import Mixture
from selftaught.datamodules.prompts import Prompts
from selftaught.datamodules.rollouts import Rollouts
from selftaught.datamodules.self_play import SelfPlay
from selftaught.datamodules.unroll_tasks import UnrollTasks

__all__ = ["Curriculum", "Experience", "MetaTasks", "Mixture", "Prompts", "Rollouts", "SelfPlay", "UnrollTasks"]
