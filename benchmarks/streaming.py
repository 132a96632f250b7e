"""How preparing a library scales from 100 MB to 1 GB: time, private memory, and the delay of a second start.

    python benchmarks/streaming.py

Each library is eight JSONL topics of distinct documents, stitched together from stretches of the Python standard
library. Each start is the real command, from an empty cache the first time, and ends after 20 steps. Private memory is
the peak anonymous memory of the process, sampled every 20 ms, so this needs Linux.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from selftaught.language.library import STANDARD_LIBRARY, find_library

TOPICS = 8
PROBE = """
from lightning.pytorch import Callback
class FirstStep(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 0:
            print("First step", flush=True)
"""


def write_library(folder: Path, megabytes: int) -> None:
    paths = [path for topic in find_library(STANDARD_LIBRARY).topics for path in topic.files]
    source, rng = "".join(path.read_text(errors="ignore") for path in paths), random.Random(0)
    folder.mkdir()
    for topic in range(TOPICS):
        with (folder / f"topic{topic}.jsonl").open("wb") as file:
            while file.tell() < megabytes * 10**6 / TOPICS:
                starts = (rng.randrange(len(source)) for _ in range(rng.randint(1, 7)))
                file.write(json.dumps({"text": "".join(source[at : at + 500] for at in starts)}).encode() + b"\n")


def start(work: Path, run: str) -> tuple[dict[str, float], float]:
    """The seconds at which each stage was announced, and the peak private memory in MiB."""
    command = [sys.executable, "-m", "selftaught", "fit", "--config", "curriculum", "--data.corpus", "library"]
    command += ["--run_dir", run, "--trainer.max_steps", "20", "--trainer.callbacks", "probe.FirstStep"]
    environment = os.environ | {"SELFTAUGHT_CACHE": str(work / "cache")}
    marks, peak, log = {}, 0, work / f"{run}.log"
    began = time.perf_counter()
    with log.open("w") as out, subprocess.Popen(command, cwd=work, env=environment, stdout=out, stderr=out) as process:
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, int(found[1]))
            for mark in re.findall(r"Tokenising(?= \d+ of)|topics;|First step", log.read_text()):
                marks.setdefault(mark, time.perf_counter() - began)
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit(log.read_text())
    return marks, peak / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    options = parser.parse_args()
    print("| Library | Tokenising | First start to first step | Its peak | Second start to first step | Its peak |")
    print("|---" * 6 + "|")
    for size in options.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            write_library(work / "library", size)
            (work / "probe.py").write_text(PROBE)
            (first, first_peak), (second, second_peak) = start(work, "first"), start(work, "second")
        tokenising = first["topics;"] - first["Tokenising"]
        print(
            f"| {size:,} MB | {tokenising:.1f} s ({size / tokenising:.1f} MB/s) | {first['First step']:.1f} s "
            f"| {first_peak:.0f} MiB | {second['First step']:.1f} s | {second_peak:.0f} MiB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
