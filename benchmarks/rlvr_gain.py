"""What test-time RL gains on the first 20 MBPP+ problems, beside a control and the original's task types.

    python benchmarks/rlvr_gain.py cruxeval.jsonl --work runs/gain

The recipe trains first, alone; all else goes two at a time, on one thread each. Started again, it resumes. Intervals
are 95% bootstrap intervals of the paired difference, over problems and over each problem's samples.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

RECIPE = ["--config", "rlvr-mbpp", "--trainer.accelerator", "cpu"]
ONE_THREAD = ["--threads", "1"]
ARMS = {
    "trained": [],
    "three types": ["--data.tasks", "{solve: 0, induction: 16, deduction: 34, abduction: 34}", *ONE_THREAD],
    "format control": ["--data.reward", "format", *ONE_THREAD],
    "untrained": None,
}
GREEDY = ["--data.eval_temperature", "0", "--data.eval_samples", "1"]
OTHERS = ["--data.skip", "20", "--data.count", "50"]
VIEWS = {
    "sampled": ["--data.eval_samples", "32"],
    "greedy": GREEDY,
    "50 others, sampled": [*OTHERS, "--data.eval_samples", "6"],
    "50 others, greedy": [*OTHERS, *GREEDY],
}


def selftaught(*arguments: object, log: Path) -> str:
    with log.open("a") as errors:
        command = [sys.executable, "-m", "selftaught", *map(str, arguments)]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, text=True, check=True).stdout


def measure(arm: str, options: argparse.Namespace, views: Iterable[str] = VIEWS) -> dict:
    """The run's minutes, each view's passes by problem, and CRUXEval's accuracies."""
    work = options.work / f"seed-{options.seed}"
    work.mkdir(parents=True, exist_ok=True)
    run_dir, log, kept = work / arm, work / f"{arm}.log", work / f"{arm}.json"
    results = json.loads(kept.read_text()) if kept.exists() else {}
    weights = [*RECIPE, "--seed_everything", options.seed]
    if (flags := ARMS[arm]) is not None:
        if "minutes" not in results:
            began = time.perf_counter()
            selftaught("fit", *weights, *flags, "--run_dir", run_dir, log=log)
            results["minutes"] = (time.perf_counter() - began) / 60
            kept.write_text(json.dumps(results))
        weights = ["--run_dir", run_dir]
    for view in (view for view in views if view not in results):
        samples, verdicts, passes = work / f"{arm} {view}.jsonl", work / f"{arm} verdicts.jsonl", defaultdict(list)
        selftaught("predict", *weights, *ONE_THREAD, *VIEWS[view], "--data.samples_to", samples, log=log)
        selftaught("score", "--problems", "mbpp", "--samples", samples, "--out", verdicts, "--workers", 1, log=log)
        for row in map(json.loads, verdicts.read_text().splitlines()):
            passes[row["task_id"]].append(row["plus"])
        results[view] = list(passes.values())
        kept.write_text(json.dumps(results))
    if arm in ("untrained", "three types") and "CRUXEval" not in results:
        crux = ["--data.problems", options.cruxeval, "--data.count", 200, *GREEDY]
        table = dict(line.split() for line in selftaught("test", *weights, *ONE_THREAD, *crux, log=log).splitlines())
        results["CRUXEval"] = [float(table[f"test/{name}"]) for name in ("pass@1", "abduction_accuracy")]
        kept.write_text(json.dumps(results))
    return results


def gain(after: list[list[bool]], before: list[list[bool]]) -> str:
    rng, sides = np.random.default_rng(0), np.array([after, before])
    rates, samples = sides.mean(2), sides.shape[2]
    drawn = rng.binomial(samples, rates[:, rng.integers(len(after), size=(10_000, len(after)))]).mean(2) / samples
    low, high = np.percentile(100 * (drawn[0] - drawn[1]), [2.5, 97.5])
    return f"{100 * (rates[0] - rates[1]).mean():+.1f} [{low:+.1f}, {high:+.1f}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cruxeval", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    measure("trained", options, views=())
    with ThreadPoolExecutor(2) as pool:
        results = dict(zip(ARMS, pool.map(lambda arm: measure(arm, options), ARMS), strict=True))
    print("| Model | Minutes | " + " | ".join(VIEWS) + " |\n|---|---|" + "---|" * len(VIEWS))
    for arm, own in results.items():
        print(f"| {arm} | {own.get('minutes', 0):.0f} | " + " | ".join(f"{np.mean(own[v]):.1%}" for v in VIEWS) + " |")
    for after, before in [*((arm, "untrained") for arm in ARMS if arm != "untrained"), ("trained", "format control")]:
        print(
            f"| {after} − {before} | | " + " | ".join(gain(results[after][v], results[before][v]) for v in VIEWS) + " |"
        )
    for arm in ("untrained", "three types"):
        cells = (f"{rate:.1%} ± {(rate * (1 - rate) / 200) ** 0.5:.1%}" for rate in results[arm]["CRUXEval"])
        print(f"CRUXEval, {arm}: output and input prediction, with standard errors: " + ", ".join(cells))


if __name__ == "__main__":
    main()
