"""This process among the ranks of a job, before a Trainer exists and after it has failed."""

import os
import threading
import time

_FIRST_PID = "SELFTAUGHT_FIRST_RANK_PID"


def is_first_rank() -> bool:
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def started_with_others() -> bool:
    """Whether srun or torchrun has started several ranks at once."""
    return any(os.environ.get(name, "1") not in ("", "1") for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))


def end_with_first_rank() -> None:
    """A rank that Lightning started ends with the one that started it, for which NCCL would wait half an hour."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    if is_first_rank():
        os.environ[_FIRST_PID] = str(os.getpid())
    elif os.environ.get(_FIRST_PID) == str(parent := os.getppid()):
        threading.Thread(target=watch, args=[parent], daemon=True).start()


def let_first_rank_speak(seconds: float) -> None:
    """It has most likely met the same error, or caused this one. The others speak only if it does not end the job."""
    if not is_first_rank():
        time.sleep(seconds)
