"""Fits Lightning's own part of a checkpoint to a branch's settings: its counters, optimisers and schedulers.

This uses the loop's private state. tests/test_branches.py fails when that changes.
"""

import inspect
import logging
import warnings
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import LRScheduler

from selftaught.errors import UserError, explained
from selftaught.run.branches import Branch

log = logging.getLogger(__name__)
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


def retune(trainer: Trainer, checkpoint: dict[str, Any], branch: Branch) -> None:
    """Lightning would restore the parent's rate, decay and schedule along with the optimisers' moments."""
    if len(checkpoint["optimizer_states"]) != len(trainer.optimizers):
        raise UserError("A branch cannot change the number of optimisers.")
    scheduled = _replay_schedulers(trainer, checkpoint)
    for place, optimizer in enumerate(trainer.optimizers):
        inner = getattr(optimizer, "optimizer", optimizer)  # which DeepSpeed wraps
        saved, fresh = checkpoint["optimizer_states"][place], trainer.strategy.optimizer_state(optimizer)
        arguments = inspect.signature(type(inner)).parameters.keys() - {"params"}
        if _is_other_optimizer(saved, fresh, arguments, branch):
            checkpoint["optimizer_states"][place] = fresh
            if trainer.is_global_zero:
                log.warning("The optimiser is another than the parent's, so its state starts afresh.")
        elif id(inner) in scheduled or _may_retune(branch):
            for old, new in zip(saved["param_groups"], fresh["param_groups"], strict=True):
                # Other entries may be state, as in optimisers that find their own rate.
                old.update({key: new[key] for key in new if key in arguments or key.endswith(("lr", "momentum"))})


def _may_retune(branch: Branch) -> bool:
    return branch.alters("model") or not branch.parent


def _is_other_optimizer(saved: dict[str, Any], fresh: dict[str, Any], arguments: set[str], branch: Branch) -> bool:
    old, new = (
        [(len(group["params"]), group.keys() & arguments) for group in each["param_groups"]] for each in (saved, fresh)
    )
    return _may_retune(branch) and (old != new or any(key.endswith(".optimizer") for key in branch.changes))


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
        if not trainer.fit_loop._should_accumulate():
            optimization.optim_progress.optimizer.step.increment_ready()
            optimization.optim_progress.optimizer.step.increment_completed()
        return {}

    vars(optimization)["run"] = run
    return lambda: delattr(optimization, "run")


def state_of(trainer: Trainer) -> dict[str, Any]:
    """What a checkpoint would hold now. Every rank must ask."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def realign(trainer: Trainer) -> None:
    """Lightning guesses from the validation interval whether a restored step was counted, and errs if that changed."""
    if trainer.lightning_module.automatic_optimization:
        trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step
