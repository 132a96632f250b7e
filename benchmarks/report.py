"""`selftaught report` on long and on wide runs: its seconds and peak memory, in a process of its own.

    python benchmarks/report.py                    every case
    python benchmarks/report.py --case million     one run of a million rows

The files have a language run's columns, with nine digits as `fit` writes them, and validate every 200 rows.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.csv

BLOCK_CELLS = 2_000_000
FIGURES = ["train/loss", "train/loss_last_100", "train/perplexity", "train/lr", "train/grad_norm"]
FIGURES += ["curriculum/probe_tokens", "replay/size", "replay/mean_loss", "replay/mean_age", "replay/offered"]
FIGURES += [f"throughput/{name}" for name in ("steps_per_second", "tokens_per_second", "peak_memory_mib")]
FIGURES += ["val/loss", "val/bits_per_byte", "val/topic_mean_loss"]


class Case(NamedTuple):
    runs: int
    rows: int
    topics: int


CASES = {"million": Case(1, 1_000_000, 13), "four-runs": Case(4, 1_000_000, 13), "topics": Case(1, 100_000, 300)}


def write_metrics(path: Path, case: Case, seed: int) -> int:
    families = ("topic_weight", "topic_loss", "val/loss")
    names = sorted([*FIGURES, *(f"{family}/topic{n:03d}" for family in families for n in range(case.topics))])
    header, rng = ["step", "epoch", "train/tokens", *names], np.random.default_rng(seed)
    options = pyarrow.csv.WriteOptions(include_header=False)
    with path.open("wb") as file:
        file.write(",".join(header).encode() + b"\n")
        for steps in np.array_split(np.arange(1, case.rows + 1), case.rows * len(names) // BLOCK_CELLS + 1):
            columns = [steps, steps * 0, steps * 4096]
            for number, name in enumerate(names):
                values = 1 + number % 7 / 7 + 4 / (1 + steps / 1000) ** 0.3 + rng.normal(0, 0.1, len(steps))
                columns.append(pyarrow.array(values.round(8), mask=(steps % 200 > 0) & name.startswith("val/")))
            pyarrow.csv.write_csv(pyarrow.table(columns, header), file, options)
    return len(header)


def measure(name: str, case: Case, folder: Path) -> None:
    for seed in range(case.runs):
        (run := folder / f"run-{seed}").mkdir()
        (run / "config.yaml").write_text(f"seed_everything: {seed % 2}\nmodel: {{lr: {seed // 2 + 1}.0e-3}}\n")
        columns = write_metrics(run / "metrics.csv", case, seed)
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "selftaught", "report", folder])
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    if status:
        sys.exit(f"`selftaught report` failed on {name}.")
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    size = sum(path.stat().st_size for path in folder.glob("*/metrics.csv")) / 2**20
    cells = [name, f"{case.runs} × {case.rows:,} × {columns}", f"{size:,.0f}", f"{seconds:.1f}"]
    cells += [f"{usage.ru_utime + usage.ru_stime:.1f}", f"{peak:,.0f}"]
    print(f"| {' | '.join(cells)} | {(folder / 'report.html').stat().st_size / 2**20:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", choices=CASES, action="append")
    names = parser.parse_args().case or CASES
    print("| Case | Runs × rows × columns | CSV, MiB | Seconds | CPU seconds | Peak memory, MiB | Page, MiB |")
    print("|---" * 7 + "|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, CASES[name], Path(folder))


if __name__ == "__main__":
    main()
