"""Makes batches in worker processes, from orders that are placed a fixed number of batches ahead."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader

from selftaught.datamodules.sources import Batches, Order
from selftaught.errors import UserError


def made_by_workers(
    batches: Batches, order_of: Callable[[int], Order], first: int, workers: int, ahead: int, pin_memory: bool
) -> Iterator[Any]:
    """Batch `first` and all that follow. Taking batch n asks for no order beyond n + `ahead`.

    The workers end when the iterator is dropped.
    """
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=map(order_of, count(first)),
        num_workers=workers,
        prefetch_factor=ahead // workers,
        collate_fn=_unchanged,
        pin_memory=pin_memory,
        worker_init_fn=leave_signals_to_the_trainer,
        generator=torch.Generator(),  # or starting would draw from the global one
    )
    try:
        yield from loader
    except UserError as error:  # torch has put the worker's traceback before the message
        raise UserError(str(error).rpartition("UserError: ")[2].strip()) from None


def _unchanged(batch: Any) -> Any:
    return batch


def leave_signals_to_the_trainer(worker: int) -> None:
    """A scheduler signals all of a job's processes, and the trainer needs its workers until it has saved."""
    for number in (signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigtimedwait"):  # macOS cannot tell who sent a signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_end_when_told_by, args=[os.getppid()], daemon=True).start()


def _end_when_told_by(parent: int) -> None:
    """Or soon after it has been killed, since a worker shares its lock on the run."""
    while os.getppid() == parent:
        if (sent := signal.sigtimedwait([signal.SIGTERM], 0.2)) and sent.si_pid == parent:
            break
    os._exit(0)
