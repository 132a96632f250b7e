"""How many sampled tokens `Learnability` saves a tiny model, and how long choosing among a million prompts takes.

    python benchmarks/learnability.py learning runs/learnability
    python benchmarks/learnability.py speed

Every run ends at the same count of sampled tokens, where `selftaught compare` would end them at the same step. Started
again, `learning` keeps the runs that are finished.
"""

import argparse
import io
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import common  # noqa: F401
import learnability_tasks as tasks
import numpy as np
import torch
from lightning.pytorch import Callback, Trainer, seed_everything

from selftaught.datamodules import Prompts
from selftaught.lightning_modules import RLVR
from selftaught.reasoning import Batched
from selftaught.reasoning.prompts.choosing import Chooser
from selftaught.report import statistics
from selftaught.sampling import Learnability, Uniform


class Set(NamedTuple):
    groups: list[str]
    prompts: int
    tokens: int


SHORT = [group for group in tasks.GROUPS if not group.startswith(("mirror", "triple"))]
LEARNABLE = [f"{task}{length}" for task in ("largest", "end", "next") for length in tasks.LENGTHS]
SETS = {
    "mixed": Set(tasks.GROUPS, 8000, 180_000),
    "short": Set(SHORT, 8000, 140_000),
    "learnable": Set(LEARNABLE, 3600, 60_000),
    "few": Set(tasks.GROUPS, 1200, 180_000),
}
METHODS = {  # the sampler, the field that it chooses by, and refills
    "uniform": (Uniform, None, 0),
    "groups": (Learnability, "group", 0),
    "single": (Learnability, None, 0),
    "refill": (Uniform, None, 3),
}
VALIDATIONS = 10


class Curve(Callback):
    """Sampled tokens and held-out accuracy at each validation. It ends the run at the first beyond the budget."""

    def __init__(self, data: Prompts, budget: int) -> None:
        self.data, self.budget, self.points = data, budget, []

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self.points.append((self.data.consumed["tokens"], float(trainer.callback_metrics["val/reward"])))
        trainer.should_stop = self.points[-1][0] >= self.budget


def train(model: Path, chosen: Set, method: str, seed: int, options: argparse.Namespace) -> list[tuple[int, float]]:
    seed_everything(seed, verbose=False)
    sampler, field, refills = METHODS[method]
    held_out = tasks.puzzles(chosen.groups, 960, f"{options.split} held out", seed)
    data = Prompts(
        tasks.puzzles(chosen.groups, chosen.prompts, options.split, seed),
        held_out,
        tasks.puzzles(chosen.groups, 1, "warm-up", seed),  # never scored; it keeps all of the first for training
        sampler=sampler(),
        group_field=field,
        refills=refills,
        batch_size=32,
        samples=8,
        max_new_tokens=12,
        total_steps=None,
    )
    speedy = {"generator": Batched(256), "share_prefixes": False}  # so short a prompt is not worth sharing
    module = RLVR(str(model), estimator="grpo", lr=options.lr, betas=(0.9, 0.99), **speedy)
    curve = Curve(data, chosen.tokens)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    every = chosen.tokens // (VALIDATIONS * (2000 if refills else 900))  # about the tokens of a step
    trainer = Trainer(accelerator="cpu", gradient_clip_val=1.0, val_check_interval=every, callbacks=curve, **quiet)
    trainer.fit(module, datamodule=data)
    return curve.points


def interval(values: np.ndarray, form: str) -> str:
    found = statistics.estimate((100 * values).tolist())
    return f"{found.mean:{form}}" + (f" ({found.low:{form}} to {found.high:{form}})" if found.size > 1 else "")


def tokens_needed(own: np.ndarray, uniform: np.ndarray) -> float:
    """The share of the budget at which the mean of the curves `own`, [seeds, percent], reaches uniform's last value."""
    needed = statistics.budget_to_reach((np.arange(101), own.mean(0)), uniform[:, -1].mean(), higher_is_better=True)
    return np.inf if needed is None else needed


def show(name: str, runs: dict[str, list[Any]]) -> None:
    budgets = np.linspace(0, SETS[name].tokens, 101)
    curves = {method: np.array([np.interp(budgets, *np.transpose(one)) for one in own]) for method, own in runs.items()}
    uniform = curves["uniform"]
    print(f"\n{name}: {len(uniform)} seeds, from {100 * uniform[:, 0].mean():.1f}%")
    print("Method | Final accuracy | Less uniform's | At 60% of the tokens, less uniform's final | Tokens needed")
    resamples = np.random.default_rng(0).integers(len(uniform), size=(2000, len(uniform)))
    for method, own in curves.items():
        resampled = [tokens_needed(own[seeds], uniform[seeds]) for seeds in resamples]
        shares = (tokens_needed(own, uniform), *np.quantile(resampled, [0.025, 0.975], method="nearest"))
        needed = "{} ({} to {})".format(*(f"{each:.0f}%" if each <= 100 else "over 100%" for each in shares))
        gains = (interval(own[:, percent] - uniform[:, -1], "+.1f") for percent in (100, 60))
        print(method, interval(own[:, -1], ".1f"), *gains, needed, sep=" | ", flush=True)


def learning(options: argparse.Namespace) -> None:
    if not ((model := options.out / "model") / "model.safetensors").exists():
        tasks.warm_up(model)
    for name in options.sets:
        runs: dict[str, list[Any]] = {method: [] for method in ("uniform", *options.methods)}
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            for method, own in runs.items():
                path = options.out / f"{options.split}-{options.lr}-{name}-{method}-{seed}.json"
                if not path.exists():
                    path.write_text(json.dumps(train(model, SETS[name], method, seed, options)))
                own.append(json.loads(path.read_text()))
        show(name, runs)


def speed(options: argparse.Namespace) -> None:
    """A step of 256 prompts with 8 answers each. Of single prompts, a tenth have been heard before."""
    ids, rng = [str(number) for number in range(1_000_000)], np.random.default_rng(0)
    grouped = [f"group {number % 50}" for number in range(len(ids))]
    for sampler, groups in ((Uniform, None), (Learnability, grouped), (Learnability, None)):
        chooser, times = Chooser(sampler()), []
        chooser.start(ids, groups, 0, new_run=True, reports=True)
        if sampler is Learnability and groups is None:
            for part in np.array_split(np.arange(0, len(ids), 10), 100):
                chooser.observe(part, rng.integers(2, size=(len(part), 8)), rng.integers(8, 800, len(part)))
        for step in range(100):
            rewards, tokens = rng.integers(2, size=(256, 8)).tolist(), rng.integers(8, 800, 256).tolist()
            began = time.perf_counter()
            chooser.observe(chooser.choose(256, rng, step), rewards, tokens)
            chooser.metrics()
            times.append(1000 * (time.perf_counter() - began))
        began = time.perf_counter()
        torch.save(chooser.state(), file := io.BytesIO())
        chooser.load(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        print(
            f"{sampler.__name__}, {'50 groups' if groups else 'single prompts'}: median {np.median(times):.1f} ms, "
            f"slowest {max(times):.1f} ms; {file.tell() / 1e6:.0f} MB saved and loaded in "
            f"{time.perf_counter() - began:.1f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("learning")).set_defaults(run=learning)
    command.add_argument("out", type=Path)
    command.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    command.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    command.add_argument("--seeds", type=int, default=8)
    command.add_argument("--first_seed", type=int, default=0)
    command.add_argument("--lr", type=float, default=7e-4)
    command.add_argument("--split", choices=("reported", "tuning"), default="reported")
    commands.add_parser("speed").set_defaults(run=speed)
    torch.set_num_threads(1)
    given = parser.parse_args()
    given.run(given)
