"""Each workload on each strategy, with the real engines on two CPU ranks."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
import workloads
from support import assert_same_run, checkpoint_of, rows_of, same_weights, spawn, spawn_cold, witnessed
from torch.testing import assert_close

STRATEGIES = {
    "ddp": ["--config", "ddp"],
    "fsdp": ["--config", "fsdp"],
    "zero2": ["--config", "deepspeed"],
    "zero3": ["--config", "deepspeed", "--trainer.strategy.stage", 3],
}
# Lengths that put the second step in the middle of a rollout, and validation after it.
SETTINGS = {
    "curriculum": ["--model.network.dropout", 0, "--model.network.layers", 2, "--data.replay", "null"],
    "ppo": ["--model.final_lr_ratio", 1, "--data.rollout_steps", 16, "--data.minibatch_size", 8, "--data.epochs", 2],
    "reptile": ["--model.final_lr_ratio", 1, "--data.tasks_per_step", 3, "--data.total_steps", 5],
    "rlvr": ["--model.kl_coefficient", 0.1, "--data.rounds", 2, "--data.eval_samples", 2, "--model.lr", 1e-4],
}
LORA = ["--model.lora.rank", 3, "--model.gradient_checkpointing", "true"]
CELLS = [(name, strategy) for name in workloads.NAMES for strategy in STRATEGIES]
CELLS = [cell for cell in CELLS if cell[1] != "zero3" or cell[0] in ("curriculum", "rlvr")]


def two_ranks(strategy):
    return [*STRATEGIES[strategy], "--trainer.devices", 2]


def back_to_step_two(run_dir, copy):
    shutil.copytree(run_dir, copy, symlinks=True)
    for later in sorted(Path(copy, "checkpoints").glob("step-*"))[2:]:
        later.unlink()


@pytest.mark.parametrize(("name", "strategy"), CELLS)
def test_two_ranks_update_as_one_process_would_and_resume_exactly(cli, request, name, strategy):
    fit = [*workloads.command(name, request), *SETTINGS[name], *LORA * ((name, strategy) == ("rlvr", "zero3"))]
    fit += ["--trainer.max_steps", 4, "--checkpoint.every_n_train_steps", 1, "--checkpoint.keep", "null"]
    fit += ["--trainer.gradient_clip_val", 0.01] * (name != "reptile")
    two = [*fit, *two_ranks(strategy), "--trainer.accumulate_grad_batches", 2, "--trainer.val_check_interval", 6]
    spawn(*two, "--run_dir", "two", "--trainer.callbacks", "support.Witness")
    assert any(key.startswith("val/") for key in rows_of("two")[0])
    batches, built, kept = witnessed()
    assert batches[0] != batches[1]
    if strategy in ("fsdp", "zero3") and name in ("curriculum", "rlvr"):
        assert built[1] == 0
        assert max(kept) < 0.55 * built[0]

    one = [*fit, "--trainer.accumulate_grad_batches", 4, "--trainer.limit_val_batches", 0]
    cli(*one, "--run_dir", "one", "--trainer.callbacks", "support.Reenactment")
    split, single = checkpoint_of("two"), checkpoint_of("one")
    assert split["selftaught"]["module"] == single["selftaught"]["module"]
    # Adam magnifies the rounding of tiny gradients.
    assert_close(split["state_dict"], single["state_dict"], rtol=0, atol=2e-5)
    assert_close(*(each["optimizer_states"][0]["state"] for each in (split, single)), rtol=1e-3, atol=1e-7)

    back_to_step_two("two", "resumed")
    spawn("fit", "--run_dir", "resumed")
    assert_same_run("two", "resumed")

    back_to_step_two("two", "fewer")
    said = cli("fit", "--run_dir", "fewer", "--trainer.strategy", "auto", "--trainer.devices", 1).err
    assert "ranks changed from 2 to 1" in said
    assert all(each["step"] == 4 for each in checkpoint_of("fewer")["optimizer_states"][0]["state"].values())
    assert "test/" in cli("test", "--run_dir", "two").out
