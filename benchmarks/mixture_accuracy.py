"""Test accuracy of the `mixture` recipe with its sampler, with uniform sampling, and on the clean sources alone.

    python benchmarks/mixture_accuracy.py

A seed decides the splits, the wrong labels, the first weights and the draws, and is shared by the samplers. All train
on equally many examples. An interval is Student's 95% one for the mean over seeds; a difference's is over paired runs.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import Parsed, configs
from scipy import stats

CLEAN = {"class_path": "Fixed", "init_args": {"weights": {"clean_a": 1, "clean_b": 1, "clean_c": 1}}}
SAMPLERS = {"uniform": {"class_path": "Uniform"}, "progress": {"class_path": "LearningProgress"}, "clean": CLEAN}


def measure(sampler: str, wrong: float, steps: int, seed: int) -> tuple[float, float]:
    """The test accuracy, and the share of the examples that came from the last three sources, in percent."""
    layer = configs.read(configs.find("mixture"))
    data = layer["data"]["init_args"]
    for split in ("train", "val", "test"):
        for source in data[split].values():
            source["init_args"] |= {"seed": seed} | ({"wrong": wrong} if "wrong" in source["init_args"] else {})
    data |= {"sampler": SAMPLERS[sampler], "total_steps": steps}
    flags = [f"--seed_everything={seed}", "--trainer.accelerator=cpu", "--trainer.limit_val_batches=0"]
    with tempfile.TemporaryDirectory() as run_dir:
        run = Parsed("fit", [layer], [*flags, "--trainer.enable_progress_bar=false"], Path(run_dir))
        run.trainer.fit(run.model, datamodule=run.datamodule)
        (scores,) = run.trainer.test(run.model, datamodule=run.datamodule, verbose=False)
    rows = run.datamodule.sampler.rows
    return 100 * scores["test/accuracy"], 100 * rows[3:].sum() / rows.sum()


def interval(values: Any, sign: str = "") -> str:
    mean, half = np.mean(values), stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)
    return f"{mean:{sign}.1f} ({mean - half:{sign}.1f} to {mean + half:{sign}.1f})".replace("-", "−")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--wrong", type=float, nargs="+", default=[1.0, 0.5, 0.0], help="In the last three sources.")
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(
        "| Random labels | Steps | `Uniform` | `LearningProgress` | Clean sources alone | Gain on `Uniform` "
        "| Share of the gap | Drawn from those sources |\n|---|---|---|---|---|---|---|---|"
    )
    for wrong in options.wrong:
        runs = {
            sampler: np.array([measure(sampler, wrong, options.steps, seed) for seed in range(options.seeds)]).T
            for sampler in SAMPLERS
            if wrong or sampler != "clean"
        }
        uniform, (progress, drawn) = runs["uniform"][0], runs["progress"]
        clean = runs["clean"][0] if wrong else uniform
        gap = (clean - uniform).mean()
        cells = [f"{wrong:.0%}", f"{options.steps:,}", *map(interval, (uniform, progress, clean))]
        cells += [interval(progress - uniform, "+"), f"{(progress - uniform).mean() / gap:.0%}" if gap > 0 else ""]
        print(f"| {' | '.join(cells)} | {drawn.mean():.0f}% |", flush=True)


if __name__ == "__main__":
    main()
