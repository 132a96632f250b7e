"""Fits Lightning's own part of a checkpoint to a branch's settings: its counters, optimisers and schedulers.

This uses the loop's private state. tests/test_branches.py fails when that changes.
"""

import inspect
import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import LRScheduler

from selftaught.errors import UserError, explained
from selftaught.files.class_paths import describe
from selftaught.run.branches import Branch

log = logging.getLogger(__name__)
Tuning = dict[str, Any]
_USUAL = {"lr", "weight_decay", "betas", "eps", "momentum"}  # which a subclass may take as **kwargs
_PLATEAU_STATE = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


def recount(checkpoint: dict[str, Any], before: int, after: int, is_one_epoch: bool) -> None:
    """Count batches as if each step had accumulated `after` of them, and open the epoch that the parent ended."""
    loop = checkpoint["loops"]["fit_loop"]
    batches = loop["epoch_loop.batch_progress"]
    if is_one_epoch and loop["epoch_progress"]["total"]["completed"]:
        checkpoint["epoch"], batches["current"] = 0, dict(batches["total"])
        for counts in loop["epoch_progress"].values():
            counts.update(ready=1, started=1, processed=0, completed=0)
    for counts in (batches["total"], batches["current"]):
        shift = counts["ready"] // before * after - counts["ready"]
        counts.update({name: count + shift for name, count in counts.items()})


def tuning_of(trainer: Trainer) -> list[Tuning]:
    """Each optimiser's class and its groups' arguments. Other entries may be state, as where it finds its own rate."""
    found = []
    for optimizer in map(_unwrapped, trainer.optimizers):
        arguments = inspect.signature(type(optimizer)).parameters.keys() - {"params"} | _USUAL
        groups = [
            {
                key: describe(value.tolist() if torch.is_tensor(value) else value)
                for key, value in group.items()
                if key in arguments or key.endswith(("_lr", "_momentum"))
            }
            for group in optimizer.param_groups
        ]
        found.append({"class": type(optimizer).__name__, "groups": groups})
    return found


def _unwrapped(optimizer: Any) -> Any:
    return getattr(optimizer, "optimizer", optimizer)  # from DeepSpeed's


def retune(trainer: Trainer, checkpoint: dict[str, Any], branch: Branch, before: list[Tuning] | None) -> dict[str, Any]:
    """Lightning would restore the parent's rate, decay and schedule along with the optimisers' moments.

    `before` is the parent's `tuning_of` at its start, if it recorded that. Returns how the branch's differs.
    """
    if len(checkpoint["optimizer_states"]) != len(trainer.optimizers):
        raise UserError("A branch cannot change the number of optimisers.")
    tuning = tuning_of(trainer)
    changes: dict[str, Any] = {}
    scheduled = _replay_schedulers(trainer, checkpoint)
    may_differ = branch.alters("model") or not branch.parent
    for place, (optimizer, now) in enumerate(zip(trainer.optimizers, tuning, strict=True)):
        saved, fresh = checkpoint["optimizer_states"][place], trainer.strategy.optimizer_state(optimizer)
        pairs = list(zip(saved["param_groups"], fresh["param_groups"], now["groups"], strict=False))
        sizes = [[len(group["params"]) for group in each["param_groups"]] for each in (saved, fresh)]
        lacking = may_differ and any(key not in old for old, _, own in pairs for key in own if not key.endswith("_lr"))
        if sizes[0] != sizes[1] or (
            before[place]["class"] != now["class"] if before else lacking or branch.alters("model.optimizer")
        ):
            checkpoint["optimizer_states"][place] = fresh
            if trainer.is_global_zero:
                log.warning("The optimiser is another than the parent's, so its state starts afresh.")
            continue
        for number, (old, new, own) in enumerate(pairs):
            was = before[place]["groups"][number] if before else {}
            changed = [key for key in own if (was.get(key) != own[key] if before else may_differ)]
            changes |= {f"optimizer.{key}": (was[key], own[key]) for key in changed if key in was}
            # What the module or a plateau has made of an argument that is unchanged still holds.
            old.update({key: new[key] for key in (own if id(_unwrapped(optimizer)) in scheduled else changed)})
    return changes


def _replay_schedulers(trainer: Trainer, checkpoint: dict[str, Any]) -> set[int]:
    """Take each to where it would be had it run from the start. Returns the ids of the optimisers that it sets."""
    configs, saved = trainer.lr_scheduler_configs, checkpoint["lr_schedulers"]
    states, scheduled = [], set()
    for place, config in enumerate(configs):
        scheduler: Any = config.scheduler
        before = saved[place] if len(saved) == len(configs) else {}
        if config.reduce_on_plateau:
            states.append(scheduler.state_dict() | {key: before[key] for key in _PLATEAU_STATE if key in before})
        elif isinstance(scheduler, LRScheduler):
            by_step = checkpoint["global_step" if config.interval == "step" else "epoch"] // config.frequency
            with warnings.catch_warnings(), explained(f"{type(scheduler).__name__} ends before the branch", ValueError):
                warnings.simplefilter("ignore")  # that the optimiser has not stepped
                for _ in range(before.get("last_epoch", by_step)):
                    scheduler.step()
            states.append(scheduler.state_dict())
            scheduled.add(id(scheduler.optimizer))
        else:
            states.append(before or scheduler.state_dict())
            log.warning("%s is none of torch's schedulers, so it keeps its state.", type(scheduler).__name__)
    checkpoint["lr_schedulers"] = states
    return scheduled


def skip(trainer: Trainer, ranges: list[list[int]]) -> Callable[[], None]:
    """These steps take their batches and count, but never reach the module. Returns what undoes that."""
    optimization = trainer.fit_loop.epoch_loop.automatic_optimization
    train = optimization.run

    def run(*args: Any) -> Any:
        if not any(first <= trainer.global_step + 1 <= last for first, last in ranges):
            return train(*args)
        for logged in trainer.fit_loop.epoch_loop._results.values():  # or the row would repeat the last trained step's
            logged._forward_cache = None
        if not trainer.fit_loop._should_accumulate():
            optimization.optim_progress.optimizer.step.increment_ready()
            optimization.optim_progress.optimizer.step.increment_completed()
        return {}

    vars(optimization)["run"] = run
    return lambda: delattr(optimization, "run")
