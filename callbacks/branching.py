"""Carries a parent's checkpoint over to a branch's settings, and skips the steps that the branch leaves out."""

import logging
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from selftaught.callbacks.settings import Settings
from selftaught.errors import UserError
from selftaught.files.yaml_files import flatten
from selftaught.run import branch_loop, branches, checkpoints, imported, settings
from selftaught.run.branches import Branch
from selftaught.run.monitors import Monitors
from selftaught.run.protocols import Budgeted

log = logging.getLogger(__name__)


class Branching(Callback):
    """`RunDirectory` installs it."""

    def __init__(self, run_settings: Settings) -> None:
        self._settings, self._run_dir = run_settings, run_settings.run_dir
        self._branch: Branch | None = None
        self._checkpoint: dict[str, Any] | None = None
        self._record: branches.Record = {}
        self._tuning: list[branch_loop.Tuning] | None = None
        self._restored_tuning: list[branch_loop.Tuning] | None = None
        self._skips: list[list[int]] = []
        self._undo: Callable[[], None] | None = None

    def branch_at(self, trainer: Trainer, checkpoint: dict[str, Any]) -> Branch | None:
        if checkpoint is not self._checkpoint:
            self._checkpoint, self._branch = checkpoint, None
            self._record = branches.record_of(self._run_dir) or {}
            if self._record.get("step") == checkpoint["global_step"]:
                self._branch = self._compare(trainer, checkpoint)
        return self._branch

    def _compare(self, trainer: Trainer, checkpoint: dict[str, Any]) -> Branch:
        parent = branches.parent_settings(self._run_dir)
        if not parent:
            return _from_unknown(trainer, checkpoint)
        changes = self._settings.changes(trainer, parent)
        changes.pop("trainer.max_steps", None)  # a pause changes nothing
        if imported.settings_in(checkpoint):  # which has no say in the others
            changes = {key: pair for key, pair in changes.items() if key in flatten(parent)}
        for key, part in settings.parts_of(trainer).items():
            if key in changes and not _related(changes[key][0], type(part)):
                raise UserError(f"A branch cannot change {key} from {changes[key][0]} to {changes[key][1]}.")
            for name in (f"{key}.{name}" for name in getattr(part, "INHERITED", ())):
                if name in changes:
                    raise UserError(f"A branch cannot change {name}: it goes on with what that gave its parent.")
        return Branch(parent, changes)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        own = checkpoint.get(checkpoints.HEADER, {})
        self._restored_tuning = own.get("optimizers")
        if (branch := branches.at(trainer, checkpoint)) is None:
            self._skips, self._checkpoint = own.get("skip_steps", []), None
            return
        self._skips = self._record["skip_steps"]
        own.pop("settings", None)
        accumulated = trainer.accumulate_grad_batches
        before = branch.was("trainer.accumulate_grad_batches", accumulated)
        if isinstance(trainer.datamodule, Budgeted):  # type: ignore[attr-defined]
            whole = branch.was("trainer.limit_train_batches", None) or trainer.limit_train_batches
            branch_loop.recount(checkpoint, before, accumulated, whole == 1 and isinstance(whole, float))
        _revise_callbacks(trainer, checkpoint["callbacks"], recounted=before != accumulated)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The optimisers exist by now, and are restored next."""
        (checkpoint, branch), self._checkpoint = (self._checkpoint, self._branch), None
        before, self._restored_tuning = self._restored_tuning, None
        self._tuning = branch_loop.tuning_of(trainer)
        if checkpoint is None or branch is None:
            self._tuning = before or self._tuning  # a resumed run goes on with its first arguments
            return
        data, step = trainer.datamodule, checkpoint["global_step"]  # type: ignore[attr-defined]
        if isinstance(data, Budgeted) and (data.finished or (data.progress or 0) > 1):
            budget = f"data.{getattr(data, 'BUDGET', 'total_steps')}"
            raise UserError(f"At step {step} the branch has spent its budget already. Raise {budget}.")
        if 0 <= trainer.max_steps <= step:
            raise UserError(f"The branch begins at step {step}, and max_steps is {trainer.max_steps}. Raise it.")
        if self._skips and not pl_module.automatic_optimization:
            raise UserError("skip_steps needs automatic optimisation.")
        retuned = branch_loop.retune(trainer, checkpoint, branch, before)
        changes = branch.changes | ({} if branch.alters("model") else retuned)  # as when a script's code has changed
        if trainer.is_global_zero:
            self._announce(branch, changes)

    def _announce(self, branch: Branch, changes: dict[str, tuple[Any, Any]]) -> None:
        branches.save(self._record | {"changes": changes}, self._run_dir)
        lines = settings.listing(changes)
        if self._skips:
            lines += f"\n  steps {branches.described(self._skips)} are skipped"
        if not branch.parent:
            lines += "\n  the parent's settings are unknown, so keep its seed, sampler, environments and batch size"
        parent = self._record.get("parent") or self._record.get("checkpoint")
        ending = f":{lines}" if lines else ", with the same settings."
        log.warning("%s branches from %s at step %d%s", self._run_dir, parent, self._record["step"], ending)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for logger in trainer.loggers if self._record else ():
            logger.log_hyperparams({f"branch.{key}": self._record.get(key) for key in ("parent", "step")})
        if any(last > trainer.global_step for _, last in self._skips):
            self._undo = branch_loop.skip(trainer, self._skips)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self._undo is not None:
            self._undo()
        self._undo = self._checkpoint = None

    on_exception = on_train_end

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoints.header(checkpoint)["optimizers"] = self._tuning
        if self._skips:
            checkpoints.header(checkpoint)["skip_steps"] = self._skips


def _from_unknown(trainer: Trainer, checkpoint: dict[str, Any]) -> Branch:
    """Its counts show how many batches made a step."""
    now, cursor = trainer.accumulate_grad_batches, checkpoint.get("experience", {}).get("cursor")
    before = cursor // checkpoint["global_step"] if cursor else now
    return Branch({}, {"trainer.accumulate_grad_batches": (before, now)} if before != now else {})


def _related(path: str, kind: type) -> bool:
    """A class that only the parent's script could import may be this one."""
    with suppress(ImportError, AttributeError, ValueError):
        before = pkgutil.resolve_name(path)
        return issubclass(kind, before) or issubclass(before, kind)
    return True


def _revise_callbacks(trainer: Trainer, states: dict[str, Any], recounted: bool) -> None:
    """The parent's end is not the branch's, and neither are the files that it kept as its best."""
    for key in [key for key, state in states.items() if checkpoints.early_stop([state])]:
        del states[key]
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        key = callback.state_key
        if isinstance(callback, EarlyStopping) and key in states:
            states[key]["patience"] = callback.patience
        elif isinstance(callback, ModelCheckpoint) or (recounted and isinstance(callback, Monitors)):
            states.pop(key, None)
        elif key in states:
            states[key].update(getattr(callback, "_IN_A_BRANCH", {}))
