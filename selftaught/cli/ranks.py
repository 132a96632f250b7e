"""What a launcher tells this process about its rank, for use before a Trainer exists."""

import os


def is_first_rank() -> bool:
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def started_with_others() -> bool:
    """Whether srun or torchrun has started several ranks at once."""
    return any(os.environ.get(name, "1") not in ("", "1") for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
