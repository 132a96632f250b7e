"""Tokens per second of the `curriculum` recipe, with replay added, beside a bare loop over the same network.

    python benchmarks/overhead.py

The recipe's side is all of `fit`: sampling, probes, replay, logging, the guards, the progress display and checkpoints.
Validation is off, as it is in the bare loop, which has the same optimiser and clipping and slices its rows from one
tensor in memory. The two take turns, a few steps each, so that a busy host slows both alike.
"""

import argparse
import copy
import tempfile
import time
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from common import Stopwatch, recipe, spread
from lightning.pytorch import Callback, Trainer

TURN = 20


class BareLoop(Callback):
    """After each turn of the recipe, trains a copy of its network for as many steps."""

    seconds = 0.0

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        data = trainer.datamodule
        self.network, self.optimizer = copy.deepcopy((module.network, trainer.optimizers[0]))
        tokens = np.concatenate([topic.train.read(0, len(topic.train)) for topic in data.streams.values()])
        self.windows = torch.tensor(tokens).unfold(0, data.context + 1, 1)
        self.rows = data.batch_size

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step % TURN:
            return
        for own, followed in zip(self.optimizer.param_groups, trainer.optimizers[0].param_groups, strict=True):
            own["lr"] = followed["lr"]
        began = time.perf_counter()
        for _ in range(TURN):
            batch = self.windows[torch.randint(len(self.windows), (self.rows,))]
            F.cross_entropy(self.network(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.seconds += time.perf_counter() - began


def measure(seed: int, turns: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as run_dir:
        flags = [f"--seed_everything={seed}", f"--data.total_steps={turns * TURN}", "--trainer.limit_val_batches=0"]
        run = recipe("curriculum", run_dir, "--data.replay=ParetoReplay", *flags)
        run.trainer.callbacks += [bare := BareLoop(), watch := Stopwatch()]
        run.trainer.fit(run.model, datamodule=run.datamodule)
    tokens = run.datamodule.consumed["tokens"]
    return tokens / (watch.seconds - bare.seconds), tokens / bare.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--turns", type=int, default=20)
    options = parser.parse_args()
    ours, bare = np.array([measure(seed, options.turns) for seed in range(options.seeds)]).T
    print("| Loop | Tokens per second | Share of the bare loop's |\n|---|---|---|")
    print(f"| bare | {spread(bare, ',.0f')} | |\n| `fit` | {spread(ours, ',.0f')} | {spread(ours / bare, '.1%')} |")


if __name__ == "__main__":
    main()
