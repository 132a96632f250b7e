"""How many runs end bit-identical after SIGKILL at a random moment.

    python benchmarks/kills.py

Each trial is a run of its own: it is killed, and the same command then finishes it. Trials take turns among one process
and each strategy on two ranks. The runs are the test suite's tiny ones, which save at every step, and start as they do
there, with the imports done. So the moments fall on setting up, stepping, validating and saving.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import chdir, suppress
from itertools import cycle, islice
from pathlib import Path

import yaml

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))
os.environ.update(OMP_NUM_THREADS="1", PYTHONPATH=str(TESTS))

import support  # noqa: E402
import test_ppo  # noqa: E402
import test_prompts  # noqa: E402
import test_rlvr  # noqa: E402
import tiny_models  # noqa: E402
import warm  # noqa: E402

from selftaught.unroll.program_files import BUNDLED  # noqa: E402


def workloads() -> dict[str, list]:
    Path("language.yaml").write_text(yaml.safe_dump(support.TINY))
    Path("rlvr.yaml").write_text(yaml.safe_dump(test_rlvr.TINY))
    tiny_models.write_records(Path("problems.jsonl"), tiny_models.PROBLEMS)
    model = tiny_models.taught(Path("model"))
    Path("grpo.yaml").write_text(yaml.safe_dump(test_prompts.TINY))
    tiny_models.write_records(Path("prompts.jsonl"), test_prompts.RECORDS)
    choosing = ["--data.sampler", "Learnability", "--model.lora.rank", 2]
    programs = ["--data.programs", BUNDLED / "validation", "--data.reward", "modelled", "--data.store", "store"]
    return {
        "curriculum": ["--config", "language.yaml", "--data.corpus", TESTS.parent / "docs", "--data.total_steps", 60],
        "blockblast": [*test_ppo.SMALL, "--data.total_env_steps", 960],
        "unroll": [*programs, "--data.total_steps", 99, "--data.tasks_per_step", 2, "--trainer.log_every_n_steps", 1],
        "rlvr": ["--config", "rlvr.yaml", "--model.name", model, "--data.rounds", 6],
        "grpo": ["--config", "grpo.yaml", "--model.name", model, "--data.total_steps", 40, *choosing],
    }


def killed_after(seconds: float, command: list) -> bool:
    with open(os.devnull, "w") as silence:
        pid = warm.start(list(map(str, command)), silence.fileno(), silence.fileno())
    time.sleep(seconds)
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return warm.wait() == -signal.SIGKILL


def trials(name: str, flags: list, count: int, rng: random.Random) -> None:
    layouts = {"one": [], **{each: support.two_ranks(each) for each in support.STRATEGIES}}
    if name not in ("curriculum", "rlvr", "grpo"):
        del layouts["zero3"]
    fit = ["fit", "--config", name, *flags, "--checkpoint.every_n_train_steps", 1, "--trainer.accelerator", "cpu"]
    support.spawn(*fit, "--run_dir", f"{name}-caches")
    durations, identical, steps = {}, 0, []
    for number, layout in enumerate(islice(cycle(layouts), count)):
        command, reference = [*fit, *layouts[layout], "--run_dir"], f"{name}-{layout}"
        if layout not in durations:
            began = time.perf_counter()
            support.spawn(*command, reference)
            durations[layout] = time.perf_counter() - began
        # A run that ends before its moment comes is no trial.
        while not killed_after(rng.uniform(0, durations[layout]), [*command, run := tempfile.mkdtemp(dir=".")]):
            pass
        steps.append(max((int(path.stem[5:]) for path in Path(run).glob("checkpoints/step-*.ckpt")), default=0))
        try:
            support.spawn(*command, run)
            support.assert_same_run(reference, run)
            identical += 1
        except AssertionError as error:
            print(f"Trial {number} of {name} on {layout}, killed after step {steps[-1]}: {error}", file=sys.stderr)
    last = {support.checkpoint_of(f"{name}-{layout}")["global_step"] for layout in durations}
    middle = sum(0 < step < min(last) for step in steps)
    print(f"| `{name}` | {identical} of {count} | {middle} | {' '.join(map(str, sorted(steps)))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--recipes", nargs="+", default=["curriculum", "blockblast", "unroll", "rlvr", "grpo"])
    options = parser.parse_args()
    print(
        "| Recipe | Bit-identical | Killed between the first save and the last | Last saved step |\n" + "|---" * 4 + "|"
    )
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        flags = workloads()
        for name in options.recipes:
            trials(name, flags[name], options.kills, random.Random(0))


if __name__ == "__main__":
    main()
