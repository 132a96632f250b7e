"""Lightning's sharding strategies, made to run on CPUs too and to write the same checkpoints as one process."""

from selftaught.strategies.fsdp import FSDP2
from selftaught.strategies.zero import DeepSpeed

__all__ = ["FSDP2", "DeepSpeed"]
