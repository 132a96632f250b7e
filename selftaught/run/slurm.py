"""Putting the SLURM job that this process belongs to back in the queue."""

import logging
import os
import subprocess

log = logging.getLogger(__name__)


def job() -> str | None:
    """An array's own id would name all of its tasks."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def requeue(name: str) -> None:
    log.warning("Requeueing job %s.", name)
    try:
        refusal = subprocess.run(["scontrol", "requeue", name], capture_output=True, text=True, timeout=120).stderr
    except (OSError, subprocess.TimeoutExpired) as error:
        refusal = str(error)
    if refusal:
        log.error("scontrol says: %s. The run is saved; submit the job again to resume it.", refusal.strip())
