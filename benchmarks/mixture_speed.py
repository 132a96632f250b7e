"""Examples per second of `Mixture` beside a plain, shuffled `DataLoader`, on one module under one plain `Trainer`.

    python benchmarks/mixture_speed.py

The module and the data are the `mixture` recipe's, whose step is so short that the loader's cost shows. `Mixture`'s
time includes its feedback, its sampler and the probes. The `DataLoader` has one long epoch, so it never restarts.
Neither side logs, validates or saves. They take turns, so that a busy host slows both alike.
"""

import argparse
import gc
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from common import spread
from lightning.pytorch import Callback, LightningDataModule, Trainer, seed_everything
from torch.utils.data import ConcatDataset, DataLoader, RandomSampler

from selftaught.datamodules import Mixture
from selftaught.examples.digits import Classifier, Digits

STEPS = 1000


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


class OneByOne(Digits):
    """`Mixture` reads a `TensorDataset` in bulk, but cannot once it has a `__getitem__` of its own."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        return self.tensors[0][index], self.tensors[1][index]


class Timed(Classifier):
    """From the end of the first step, by when either side's workers have started, to the end of the last."""

    clock: Callable[[], float] = staticmethod(time.perf_counter)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.ended = self.clock()
        if not batch_idx:
            self.began = self.ended


class Own(Callback):
    """It might read `callback_metrics`, so `Mixture` computes its figures at every step."""


class Case(NamedTuple):
    name: str
    kind: type[Digits] = OneByOne
    batch_size: int = 32
    width: int = 128
    workers: int = 0
    callback: bool = False


CASES = [
    Case("The recipe, on `TensorDataset`s", Digits),
    Case("Data sets with a `__getitem__` of their own"),
    Case("The same, under a callback of your own", callback=True),
    Case("The same, with one worker", workers=1),
    Case("The same, in batches of 256", batch_size=256),
    Case("The same, 512 units wide", width=512),
]


def speed(mixed: bool, case: Case, seed: int) -> float:
    seed_everything(seed, verbose=False)
    train, val = ({str(n): case.kind(split, n, 6, float(n > 2), seed) for n in range(6)} for split in ("train", "val"))
    data = (
        Mixture(train, val, batch_size=case.batch_size, total_steps=STEPS, num_workers=case.workers)
        if mixed
        else Plain(train, case.batch_size, case.workers)
    )
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(accelerator="cpu", max_epochs=1, limit_val_batches=0, callbacks=[Own()] * case.callback, **quiet)
    trainer.fit(module := Timed(case.width), datamodule=data)
    return (STEPS - 1) * case.batch_size / (module.ended - module.began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--cases", type=int, default=len(CASES), help="How many of the table's rows to measure.")
    parser.add_argument("--cpu_time", action="store_true", help="Count the training process's CPU time alone.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.cpu_time:
        Timed.clock = staticmethod(time.process_time)
    speed(True, CASES[0], 0)  # imports and first calls
    gc.freeze()  # or a full collection, which walks all of torch, would fall to either side by chance
    print("| Case | `DataLoader` | `Mixture` | Share of the `DataLoader`'s |\n|---|---|---|---|")
    for case in CASES[: options.cases]:
        plain, ours = np.array([[speed(mixed, case, n) for mixed in (False, True)] for n in range(options.turns)]).T
        cells = [spread(plain, ",.0f"), spread(ours, ",.0f"), spread(ours / plain, ".1%")]
        print(f"| {case.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
