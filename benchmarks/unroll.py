"""What each way of searching gains over -O3 on held-out programs, for each budget of measurements.

    selftaught compare --vary config=unroll,unroll-ppo --out runs/unroll
    python benchmarks/unroll.py runs/unroll [--split validation]

The searches start from that comparison's policies. All of them share one store, so they see the same number for
the same code, and each is charged for every distinct code that it asks for. No search's numbers are reported: one fresh
timing decides whether its winner is kept, as in the tuner, and another scores it. Started again, this resumes.
"""

import argparse
import json
import sys
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import torch

from selftaught.cli.unroll import policy_of
from selftaught.unroll import search
from selftaught.unroll.program_files import read_programs
from selftaught.unroll.settings import METHODS, Settings
from selftaught.unroll.source import FACTORS
from selftaught.unroll.subject import CONFIRMING, Subject

BUDGETS, TUNER_BUDGET, FINALISTS = (0, 4, 8, 16, 32), 16, 8
ARMS = {
    "Bayesian search from Reptile's policy": ("bayes", "unroll"),
    "Reptile": ("reptile", "unroll"),
    "Multi-task PPO, fine-tuned": ("reptile", "unroll-ppo"),
    "PPO from scratch": ("scratch", "unroll"),
    "Random search": ("random", "unroll"),
}
TUNER = next(name for name, arm in ARMS.items() if arm == (METHODS[0], "unroll"))


def long_search(subject: Subject, start: tuple) -> search.Search:
    """Every choice if the budget allows. Else Bayesian search, and random search for what that leaves unspent."""
    long = search.Search(subject, 20 * TUNER_BUDGET)
    if len(FACTORS) ** len(subject.loops) <= long.budget:
        long.budget = None
        for choice in product(range(len(FACTORS)), repeat=len(subject.loops)):
            long.ask(choice)
        return long
    for method in ("bayes", "random"):
        long = search.Search(subject, long.budget, measured=long.measured, asked=long.asked)
        search.run(long, method, *start, seed=1000)
    return long


def study(subject: Subject, policies: dict, seeds: range) -> dict:
    winners = {}
    for (name, (method, recipe)), seed in product(ARMS.items(), seeds):
        winners[name, 0, seed] = search.run(search.Search(subject, 0), method, *policies[recipe, seed], seed)
        search.run(own := search.Search(subject, max(BUDGETS)), method, *policies[recipe, seed], seed)
        winners |= {(name, budget, seed): own.best(budget) for budget in BUDGETS[1:]}
    long = long_search(subject, policies["unroll", 0])
    finalists = sorted(long.measured.values(), key=lambda choice: -subject.measure(choice).gain)[:FINALISTS]
    uniform = [(action,) * len(subject.loops) for action in range(1, len(FACTORS))]

    choices = list(dict.fromkeys([subject.untouched, *winners.values(), *finalists, *uniform]))
    deciding, scoring = (
        dict(zip(choices, subject.confirm(choices, times=n * CONFIRMING), strict=True)) for n in (1, 2)
    )

    def kept(*candidates: tuple) -> float:
        best = max(candidates, key=lambda choice: deciding[choice].gain)
        return scoring[best].gain if deciding[best].clear else 0.0

    return {
        "loops": len(subject.loops),
        "floor": max(each.floor for each in scoring.values()),
        "arms": {name: [[kept(winners[name, budget, seed]) for seed in seeds] for budget in BUDGETS] for name in ARMS},
        "long": kept(subject.untouched, *finalists),
        "long measurements": len(long.measured),
        "uniform": [scoring[choice].gain for choice in uniform],
        "best uniform": kept(*uniform),
    }


def cell(gains: np.ndarray) -> str:
    """The geometric mean over programs, and its deviation over seeds."""
    speedups = np.exp(gains.mean(0))
    return f"{speedups.mean():.3f} ± {speedups.std(ddof=1):.3f}" if len(speedups) > 1 else f"{speedups[0]:.3f}"


def report(results: dict, picture: Path) -> None:
    arms = {name: np.array([own["arms"][name] for own in results.values()]) for name in ARMS}
    long, floors, uniform, own_factor = (
        np.array([own[key] for own in results.values()]) for key in ("long", "floor", "uniform", "best uniform")
    )
    tuner = arms[TUNER][:, BUDGETS.index(TUNER_BUDGET)]
    print(
        f"| Program | Loops | Tuner, {TUNER_BUDGET} | Long search | Its measurements | Noise floor |\n"
        + "|---" * 6
        + "|"
    )
    for (name, own), gains in zip(results.items(), tuner, strict=True):
        figures = f"{cell(gains[None])} | {np.exp(own['long']):.3f} | {own['long measurements']} | {own['floor']:.1%}"
        print(f"| {name} | {own['loops']} | {figures} |")
    shares = 100 * np.expm1(tuner.mean(0)) / np.expm1(long.mean())
    print(
        f"\nTuner {cell(tuner)}; long search {np.exp(long.mean()):.3f}; share of its gain by seed: {shares.round(1)}%"
    )
    for factor, gain in zip(FACTORS[1:], uniform.mean(0), strict=True):
        print(f"Factor {factor} for all loops of all programs: {np.exp(gain):.3f}")
    print(f"The best single factor for each program, or else -O3: {np.exp(own_factor.mean()):.3f}")
    print(f"Left slower than -O3 beyond the noise floor: {(tuner < -floors[:, None]).sum()} of {tuner.size}\n")
    print("| Method | " + " | ".join(map(str, BUDGETS)) + " |\n" + "|---" * (1 + len(BUDGETS)) + "|")
    for name, gains in arms.items():
        print(f"| {name} | " + " | ".join(cell(gains[:, place]) for place in range(len(BUDGETS))) + " |")

    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 4.2), layout="constrained")
    for (name, gains), marker in zip(arms.items(), "osD^v", strict=True):
        speedups = np.exp(gains.mean(0))
        axes.errorbar(BUDGETS, speedups.mean(1), speedups.std(1, ddof=1), label=name, marker=marker, capsize=3)
    axes.axhline(np.exp(long.mean()), color="grey", linestyle="--", label=f"Search with {20 * TUNER_BUDGET}")
    axes.set(xticks=BUDGETS, xlabel="Measurements a program", ylabel="Speed-up over -O3, geometric mean")
    axes.set_title(f"{len(results)} held-out programs; bars are the deviation over {tuner.shape[1]} seeds", fontsize=10)
    axes.legend(loc="lower right")
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path, help="The comparison's folder.")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--store", help="The default is selftaught's own.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    seeds, kept, results = range(options.seeds), options.work / f"{options.split}.json", {}
    runs = product(("unroll", "unroll-ppo"), seeds)
    policies = {(name, seed): policy_of(str(options.work / f"config={name}" / f"seed-{seed}")) for name, seed in runs}
    with suppress(FileNotFoundError):
        results = json.loads(kept.read_text())
    for program in (each for each in read_programs(None)[options.split] if each.name not in results):
        print(program.name, file=sys.stderr, flush=True)
        results[program.name] = study(Subject(program, Settings(store=options.store)), policies, seeds)
        kept.write_text(json.dumps(results))
    report(results, kept.with_suffix(".png"))


if __name__ == "__main__":
    main()
