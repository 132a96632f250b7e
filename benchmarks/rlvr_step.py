"""Seconds for a GRPO step, sampling included, beside TRL's GRPOTrainer.

    python benchmarks/rlvr_step.py cruxeval.jsonl

Both sides get the same token sequences as prompts, two a step, and sample 8 answers of exactly 32 tokens at temperature
1, in float32 and without gradient checkpointing. One arbitrary reward serves both, so that no group is left out for
having equal rewards. The first step of each side is not counted.
"""

import argparse
import contextlib
import io
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import recipe, spread
from datasets import Dataset
from lightning.pytorch import Callback
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from selftaught.reasoning.selfplay.styles import Brief
from selftaught.reasoning.selfplay.task_files import write_tasks
from selftaught.reasoning.selfplay.tasks import Task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, TOKENS = 2, 8, 32


class Unstopped(Brief):
    def stop(self, task: Task) -> tuple[str, ...]:
        return ()


def reward(tokens: list[int]) -> float:
    if len(tokens) != TOKENS:
        raise SystemExit(f"An answer has {len(tokens)} tokens.")
    return float(sum(tokens) % 7)


def trained(model: torch.nn.Module) -> int:
    return sum(each.numel() for each in model.parameters() if each.requires_grad)


def ours(tasks: list[Task], lora: bool, folder: str) -> tuple[np.ndarray, list[str], int]:
    """Each step's seconds, the prompts in their order, and the number of trained parameters."""
    write_tasks(Path(folder), tasks, Brief().message)
    data = {"tasks_from": folder, "rounds": 1, "tasks.deduction": len(tasks), "samples": SAMPLES, "temperature": 1}
    data |= {"max_new_tokens": TOKENS, "batch_size": PROMPTS, "rollout_size": PROMPTS}
    flags = [f"--data.{name}={value}" for name, value in data.items()] + ([] if lora else ["--model.lora=null"])
    flags += [f"--model.name={MODEL}", "--model.lr=1e-6", "--trainer.accumulate_grad_batches=1"]
    run = recipe("rlvr", f"{folder}/run", *flags, "--checkpoint.every_n_train_steps=1000")
    run.datamodule.style = Unstopped()
    run.model.configure_model()
    policy, estimate, prompts, ends = run.model.policy, run.model.estimate, [], []
    policy.end_tokens = set()

    def rewarded(rollout: Any, temperature: float) -> Any:
        prompts.extend(policy.decode(each.prompt) for each in rollout)
        rollout = [each._replace(rewards=[reward(answer.tokens) for answer in each.completions]) for each in rollout]
        if len(groups := estimate(rollout, temperature)) != PROMPTS:
            raise SystemExit("A group was left out.")
        return groups

    class Clock(Callback):
        def on_train_batch_end(self, *args: Any) -> None:
            ends.append(time.perf_counter())

    run.model.estimate = rewarded
    run.trainer.callbacks.insert(0, Clock())
    run.trainer.fit(run.model, datamodule=run.datamodule)
    return np.diff(ends), prompts, trained(policy)


def peer(prompts: list[str], lora: bool, folder: str) -> tuple[np.ndarray, int]:
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    settings = GRPOConfig(
        folder,
        per_device_train_batch_size=PROMPTS * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=TOKENS,
        generation_kwargs={"min_new_tokens": TOKENS},
        max_steps=len(prompts) // PROMPTS,
        shuffle_dataset=False,
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        MODEL,
        lambda completion_ids, **_: list(map(reward, completion_ids)),
        settings,
        Dataset.from_dict({"prompt": prompts}),
        callbacks=[Clock()],
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if lora else None,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return np.diff(ends), trained(trainer.model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cruxeval", type=Path)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    records = itertools.islice(
        map(json.loads, options.cruxeval.read_text().splitlines()), PROMPTS * (options.steps + 1)
    )
    tasks = [Task("deduction", each["code"], each["input"], each["output"]) for each in records]
    print("| Trained | `fit` | TRL | Ratio |\n|---|---|---|---|")
    for lora in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            own, prompts, count = ours(tasks, lora, folder)
            other, their_count = peer(prompts, lora, folder)
        if count != their_count:
            raise SystemExit(f"We train {count} parameters, and TRL {their_count}.")
        cells = " | ".join(spread(each, ".1f") for each in (own, other, other / own))
        print(f"| {'LoRA' if lora else 'Every weight'}, {count / 1e6:.1f}M | {cells} |", flush=True)


if __name__ == "__main__":
    main()
