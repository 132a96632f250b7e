"""Seconds for a GRPO step, sampling included, beside TRL's GRPOTrainer.

    python benchmarks/rlvr_step.py cruxeval.jsonl

Both sides get the same file of prompts and the same reward function, and sample answers of a fixed length at
temperature 1, in float32 and without gradient checkpointing. The reward is arbitrary, so that no group is left out for
having equal rewards. The first step of each side is not counted.
"""

import argparse
import contextlib
import io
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
from selftaught.reasoning.selfplay.tasks import Task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, TOKENS = 2, 8, 32


def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    if any(len(each) != TOKENS for each in completion_ids):
        raise SystemExit("An answer is not of the fixed length.")
    return [float(place % 7) for place in range(len(completion_ids))]


def write_prompts(file: Path, cruxeval: Path, count: int) -> None:
    rows = map(json.loads, cruxeval.read_text().splitlines()[:count])
    tasks = (Task("deduction", each["code"], each["input"], each["output"]) for each in rows)
    records = ({"prompt": [{"role": "user", "content": Brief().message(task)}]} for task in tasks)
    file.write_text("".join(f"{json.dumps(each)}\n" for each in records))


def trained(model: torch.nn.Module) -> int:
    return sum(each.numel() for each in model.parameters() if each.requires_grad)


def ours(lora: bool, file: Path, steps: int) -> tuple[np.ndarray, int]:
    """Each step's seconds, and the number of trained parameters."""
    data = {"prompts": file, "reward": "rlvr_step.reward", "held_out": 0, "total_steps": steps, "sampler": "Uniform"}
    data |= {"batch_size": PROMPTS, "samples": SAMPLES, "max_new_tokens": TOKENS}
    flags = [f"--data.{name}={value}" for name, value in data.items()] + ["--model.lora=null"] * (not lora)
    run = recipe("grpo", str(file.parent / "run"), *flags, f"--model.name={MODEL}", "--model.lr=1e-6")
    run.model.configure_model()
    run.model.policy.end_tokens, ends = set(), []

    class Clock(Callback):
        def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
            if len(batch.groups) != PROMPTS:
                raise SystemExit("A group was left out.")
            ends.append(time.perf_counter())

    run.trainer.callbacks.insert(0, Clock())
    run.trainer.fit(run.model, datamodule=run.datamodule)
    return np.diff(ends), trained(run.model.policy)


def peer(lora: bool, file: Path, steps: int) -> tuple[np.ndarray, int]:
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    settings = GRPOConfig(
        str(file.parent / "trl"),
        per_device_train_batch_size=PROMPTS * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=TOKENS,
        generation_kwargs={"min_new_tokens": TOKENS},
        max_steps=steps,
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompts = Dataset.from_list([json.loads(line) for line in file.read_text().splitlines()])
    adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if lora else None
    trainer = GRPOTrainer(MODEL, reward, settings, prompts, callbacks=[Clock()], peft_config=adapters)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return np.diff(ends), trained(trainer.model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cruxeval", type=Path)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    print("| Trained | `fit` | TRL | Ratio |\n|---|---|---|---|")
    for lora in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            file, steps = Path(folder, "prompts.jsonl"), options.steps + 1
            write_prompts(file, options.cruxeval, PROMPTS * steps)
            (own, count), (other, their_count) = ours(lora, file, steps), peer(lora, file, steps)
        if count != their_count:
            raise SystemExit(f"We train {count} parameters, and TRL {their_count}.")
        times = f"{spread(own, '.1f')} | {spread(other, '.1f')} | {other.mean() / own.mean():.1f}"
        print(f"| {'LoRA' if lora else 'Every weight'} | {times} |", flush=True)


if __name__ == "__main__":
    main()
