"""Examples per second of `Mixture` beside a plain, shuffled `DataLoader`, on one module under one plain `Trainer`.

    python benchmarks/mixture_speed.py

The module and the data are the `mixture` recipe's, whose step is so short that the loader's cost shows. `Mixture`'s
time includes its feedback, its sampler and the probes. The `DataLoader` has one long epoch, so it never restarts.
Neither side logs, validates or saves. They take turns, so that a busy host slows both alike.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from common import spread
from lightning.pytorch import Callback, LightningDataModule, Trainer, seed_everything
from torch.utils.data import ConcatDataset, DataLoader, RandomSampler

from selftaught.datamodules import Mixture
from selftaught.examples.digits import Classifier, Digits

STEPS = 400


class Plain(LightningDataModule):
    total_steps = STEPS

    def __init__(self, sources: dict[str, Digits], batch_size: int, workers: int) -> None:
        super().__init__()
        joined: Any = ConcatDataset(sources.values())
        shuffled = RandomSampler(joined, num_samples=STEPS * batch_size)
        self.loader = DataLoader(joined, batch_size, sampler=shuffled, num_workers=workers)

    def train_dataloader(self) -> DataLoader:
        return self.loader

    def feed_back(self, losses: torch.Tensor) -> None:
        pass


class Watch(Callback):
    """From the end of the first step, by when either side's workers have started, to the end of the last."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock, self.times = clock, []

    def on_train_batch_end(self, *args: Any) -> None:
        self.times.append(self.clock())


def speed(mixed: bool, batch_size: int, workers: int, seed: int, clock: Callable[[], float]) -> float:
    seed_everything(seed, verbose=False)
    train, val = ({str(n): Digits(split, n, 6, float(n > 2), seed) for n in range(6)} for split in ("train", "val"))
    data = (
        Mixture(train, val, batch_size=batch_size, total_steps=STEPS, num_workers=workers)
        if mixed
        else Plain(train, batch_size, workers)
    )
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(accelerator="cpu", max_epochs=1, limit_val_batches=0, callbacks=[watch := Watch(clock)], **quiet)
    trainer.fit(Classifier(), datamodule=data)
    return (STEPS - 1) * batch_size / (watch.times[-1] - watch.times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--cpu_time", action="store_true", help="Count the training process's CPU time alone.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    clock = time.process_time if options.cpu_time else time.perf_counter
    speed(True, 32, 0, 0, clock)  # imports and first calls
    print("| Batch | Workers | `DataLoader` | `Mixture` | Share of the `DataLoader`'s |\n|---|---|---|---|---|")
    for batch, workers in ((32, 0), (256, 0), (32, 1)):
        turns = [[speed(mixed, batch, workers, n, clock) for mixed in (False, True)] for n in range(options.turns)]
        plain, ours = np.array(turns).T
        cells = [spread(plain, ",.0f"), spread(ours, ",.0f"), spread(ours / plain, ".1%")]
        print(f"| {batch} | {workers} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
