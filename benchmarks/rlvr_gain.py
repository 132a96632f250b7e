"""Scores the test-time RL runs of a comparison problem by problem, beside the untrained model.

    python benchmarks/rlvr_gain.py cruxeval.jsonl runs/gain

docs/benchmarks.md has the `selftaught compare` command that trains them. A run takes too long for many seeds, so the
intervals here are 95% bootstrap intervals of the paired difference, over problems and over each problem's samples.
Two models are scored at a time, on one thread each. Started again, this resumes.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

RECIPE = ["--config", "rlvr-mbpp", "--trainer.accelerator", "cpu"]
ONE_THREAD = ["--threads", "1"]
ARMS = ("trained", "three-types", "format-control", "untrained")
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


def measure(arm: str, options: argparse.Namespace) -> dict:
    """Each view's passes by problem, and CRUXEval's accuracies."""
    work = options.work / f"seed-{options.seed}"
    work.mkdir(exist_ok=True)
    log, kept = work / f"{arm}.log", work / f"{arm}.json"
    results = json.loads(kept.read_text()) if kept.exists() else {}
    weights = [*RECIPE, "--seed_everything", options.seed]
    if arm != "untrained":
        weights = ["--run_dir", options.work / f"config={arm}" / f"seed-{options.seed}"]
    for view in (view for view in VIEWS if view not in results):
        samples, verdicts, passes = work / f"{arm} {view}.jsonl", work / f"{arm} verdicts.jsonl", defaultdict(list)
        selftaught("predict", *weights, *ONE_THREAD, *VIEWS[view], "--data.samples_to", samples, log=log)
        selftaught("score", "--problems", "mbpp", "--samples", samples, "--out", verdicts, "--workers", 1, log=log)
        for row in map(json.loads, verdicts.read_text().splitlines()):
            passes[row["task_id"]].append(row["plus"])
        results[view] = list(passes.values())
        kept.write_text(json.dumps(results))
    if arm in ("untrained", "three-types") and "CRUXEval" not in results:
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
    parser.add_argument("work", type=Path, help="The comparison's folder.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with ThreadPoolExecutor(2) as pool:
        results = dict(zip(ARMS, pool.map(lambda arm: measure(arm, options), ARMS), strict=True))
    print("| Model | " + " | ".join(VIEWS) + " |\n|---|" + "---|" * len(VIEWS))
    for arm, own in results.items():
        print(f"| {arm} | " + " | ".join(f"{np.mean(own[v]):.1%}" for v in VIEWS) + " |")
    for after, before in [*((arm, "untrained") for arm in ARMS if arm != "untrained"), ("trained", "format-control")]:
        print(
            f"| {after} − {before} | " + " | ".join(gain(results[after][v], results[before][v]) for v in VIEWS) + " |"
        )
    for arm in ("untrained", "three-types"):
        cells = (f"{rate:.1%} ± {(rate * (1 - rate) / 200) ** 0.5:.1%}" for rate in results[arm]["CRUXEval"])
        print(f"CRUXEval, {arm}: output and input prediction, with standard errors: " + ", ".join(cells))


if __name__ == "__main__":
    main()
