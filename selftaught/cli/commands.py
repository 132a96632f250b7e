"""prepare, fit, validate, test, predict and export."""

import argparse
import contextlib
import logging
import os
import shlex
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from selftaught.callbacks.checkpointer import early_stop
from selftaught.callbacks.preemption import Preempted
from selftaught.callbacks.settings import Settings
from selftaught.cli import configs, stored
from selftaught.cli.parser import Parsed
from selftaught.cli.ranks import is_first_rank, started_with_others
from selftaught.errors import UserError
from selftaught.files.storage import cache_root
from selftaught.lightning_modules.base import Learner
from selftaught.machine.console import printable
from selftaught.run import checkpoints, settings
from selftaught.run.protocols import Budgeted, Downloads
from selftaught.strategies.base import Sharded

log = logging.getLogger(__name__)


def run(command: str, arguments: list[str]) -> None:
    _quieten_lightning()
    sys.path.append(os.getcwd())  # for class paths into the user's own modules
    given, flags = _split(arguments)
    layers = [configs.read(configs.find(name)) for name in given.config]
    if any(flag in ("-h", "--help") or flag.partition("=")[0].endswith(".help") for flag in flags):
        Parsed(command, layers, flags, Path())
    for layer in layers:
        given.run_dir = given.run_dir or layer.get("run_dir")
    try:
        {"fit": _fit, "prepare": _fetch}.get(command, _evaluate)(command, given, layers, flags)
    except MisconfigurationException as error:
        raise UserError(str(error)) from error
    except SIGTERMException:  # outside training; Lightning's own exit status would be 0
        sys.exit(128 + signal.SIGTERM)


def _quieten_lightning() -> None:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (
        ".*isinstance\\(treespec, LeafSpec\\)",  # Lightning's use of torch
        ".*does not have many workers",  # workers would read ahead of the feedback
        ".*`srun` command is available",  # a login node may run a recipe too
        ".*is smaller than the logging interval",  # the last step is always logged
    ):
        warnings.filterwarnings("ignore", message)
    warnings.filterwarnings("ignore", module="jsonargparse|lightning.pytorch.cli")


def _split(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The arguments that decide which files are read, and the flags that then override those files."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--run_dir", "--run-dir")
    parser.add_argument("--ckpt_path")
    try:
        given, flags = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from error
    return given, flags


def _parse(command: str, layers: list[configs.Layer], flags: list[str], run_dir: Path) -> Parsed:
    if not any("model" in layer for layer in layers) and not any(flag.startswith("--model") for flag in flags):
        raise UserError(
            "There is no recipe to run: give --config with one that `selftaught configs` lists, "
            "or --run_dir with an existing run."
        )
    return Parsed(command, layers, flags, run_dir)


def _saved(run_dir: Path, path: Path | None = None) -> configs.Layer | None:
    """`config.yaml` comes first, since it is where a user says that an input has moved."""
    if saved := settings.in_file(run_dir):
        return saved
    path = path or checkpoints.CheckpointFolder(run_dir).newest()
    return checkpoints.load(path).get(checkpoints.HEADER, {}).get("settings") if path else None


def _prepare(parsed: Parsed, stage: str) -> None:
    """Prepare before ranks start and meet: a mistake is then reported once, and no rendezvous can time out."""
    parsed.trainer.state.fn = TrainerFn(stage)
    if isinstance(parsed.model, Learner):
        parsed.model.require_data(parsed.datamodule)
    if isinstance(parsed.trainer.strategy, Sharded):
        parsed.trainer.strategy.require_able(parsed.model, parsed.trainer)
    if parsed.datamodule is not None:
        parsed.trainer.strategy.connect(parsed.model)
        parsed.datamodule.trainer = parsed.trainer
        parsed.datamodule.prepare_data()


def _fetch(command: str, given: argparse.Namespace, layers: list[configs.Layer], flags: list[str]) -> None:
    """It runs in one process on the CPU, whatever the job will have."""
    with tempfile.TemporaryDirectory() as scratch:
        run_dir = Path(given.run_dir or scratch).expanduser()
        if not any(map(_is_recipe, layers)) and (saved := _saved(run_dir)):
            layers = stored.completed(saved, layers, flags)
        here = {"accelerator": "cpu", "strategy": "auto", "devices": 1, "num_nodes": 1, "precision": "32-true"}
        parsed = _parse("fit", layers, [*flags, *(f"--trainer.{key}={value}" for key, value in here.items())], run_dir)
        if isinstance(parsed.model, Downloads):
            parsed.model.download()
        _prepare(parsed, "fit")
    log.info("Ready. Nodes that share this cache (%s) and Hugging Face's need no network.", cache_root())


def _new_run_dir(names: list[str]) -> Path:
    stem = Path(names[0]).stem if names else "run"
    if started_with_others():
        if "SLURM_JOB_ID" not in os.environ:
            raise UserError("Ranks that a launcher starts together need --run_dir, so that they share one.")
        return Path("runs") / f"{stem}-{os.environ['SLURM_JOB_ID']}"
    path = Path("runs") / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = path.with_name(f"{path.name}-{os.getpid()}") if path.exists() else path
    sys.argv += ["--run_dir", str(path)]  # Lightning starts the other ranks with these
    return path


def _fit(command: str, given: argparse.Namespace, layers: list[configs.Layer], flags: list[str]) -> None:
    run_dir = Path(given.run_dir).expanduser() if given.run_dir else _new_run_dir(given.config)
    folder = checkpoints.CheckpointFolder(run_dir)
    start = Path(given.ckpt_path).expanduser() if given.ckpt_path else folder.newest()
    step, finished, stopped, before = 0, False, None, None
    if start is not None:
        checkpoint = checkpoints.load(start)
        step, finished = checkpoint["global_step"], checkpoint.get(checkpoints.HEADER, {}).get("finished", False)
        if not start.absolute().parent.resolve().is_relative_to(run_dir.resolve()):
            raise UserError(f"{start} is not in the run directory. To start a new run from it, use --model.init_from.")
        if "lr_schedulers" not in checkpoint:
            raise UserError(f"{start} holds weights only. To start a new run from it, use --model.init_from.")
        stopped, before = checkpoints.early_stop(checkpoint["callbacks"].values()), settings.stored(checkpoint, start)
        del checkpoint
    if not any(map(_is_recipe, layers)) and (saved := _saved(run_dir, start)):
        layers = stored.completed(stored.for_resuming(saved, step), layers, flags)

    parsed = _parse(command, layers, flags, run_dir)
    if parsed.trainer.fast_dev_run:  # type: ignore[attr-defined]
        _rehearse(layers, flags)
        return
    parts = {"model": parsed.model, "data": parsed.datamodule}
    current = settings.with_absolute_paths(parsed.settings(), parts)
    if before and (changes := settings.differences(before, current, parts)):
        keeping = " (--model.init_from keeps the weights)" * hasattr(parsed.model, "init_from")
        raise UserError(
            f"These settings cannot change in the middle of the run in {run_dir}:{changes}\n"
            f"Resume with --run_dir alone, or start a new run directory{keeping}."
        )
    resume = f"Resume it with: selftaught fit --run_dir {shlex.quote(str(run_dir))}"
    if start is not None and (finished or stopped or 0 <= parsed.trainer.max_steps <= step):
        if start == folder.newest() and folder.last.resolve() != start.resolve() and is_first_rank():
            folder.link_last(start)  # a kill came between the save and the link
        state = "has finished" if finished or stopped else "has reached max_steps"
        why = f"{stopped} " if stopped else ""
        log.info("The run in %s %s, at step %d. %sThere is nothing to do.", run_dir, state, step, why)
        return

    _prepare(parsed, "fit")
    if is_first_rank():
        parsed.run.claim()
        if start is None or not (run_dir / settings.FILE).is_file():
            settings.save(current, run_dir)
    log.info("%s", f"Resuming {run_dir} from step {step}." if start else f"Training in {run_dir}. {resume}")
    next(each for each in parsed.trainer.callbacks if isinstance(each, Settings)).parsed = current  # type: ignore[attr-defined]
    try:
        parsed.trainer.fit(parsed.model, datamodule=parsed.datamodule, ckpt_path=start, weights_only=True)
    except Preempted:
        log.info("Saved step %d. %s", parsed.trainer.global_step, resume)
        raise
    step, stopped = parsed.trainer.global_step, early_stop(parsed.trainer)
    if isinstance(parsed.datamodule, Budgeted) and not parsed.datamodule.finished and not stopped:
        log.info("Paused at step %d. %s", step, resume)
    else:
        score = f"Score it with: selftaught test --run_dir {shlex.quote(str(run_dir))}"
        log.info("Finished at step %d. %s", step, f"{stopped} {score}" if stopped else score)


def _rehearse(layers: list[configs.Layer], flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        parsed = _parse("fit", layers, flags, Path(scratch))
        _prepare(parsed, "fit")
        parsed.trainer.fit(parsed.model, datamodule=parsed.datamodule)
    log.info("fast_dev_run went through. Nothing was kept.")


def _run_dir_of(given: argparse.Namespace) -> Path:
    if given.run_dir:
        return Path(given.run_dir).expanduser()
    if folder := settings.run_dir_of(Path(given.ckpt_path).expanduser()):
        return folder
    raise UserError(f"{given.ckpt_path} is not in a run directory. Name its run with --run_dir.")


def _is_recipe(layer: configs.Layer) -> bool:
    return isinstance(layer.get("model"), dict) and "class_path" in layer["model"]


def _evaluate(command: str, given: argparse.Namespace, layers: list[configs.Layer], flags: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        checkpoint = None
        if given.run_dir or given.ckpt_path:
            run_dir = _run_dir_of(given)
            if not (saved := _saved(run_dir, given.ckpt_path and checkpoints.locate(given.ckpt_path))):
                raise UserError(f"{run_dir} is not a run directory of this command: it has no {settings.FILE}.")
            checkpoint = checkpoints.locate(given.ckpt_path or run_dir)
            checkpoints.load(checkpoint)
            # The run's own settings describe its weights better than the recipe that it started from.
            overlays = [layer for layer in layers if not _is_recipe(layer)]
            layers = stored.completed(stored.for_evaluating(saved, command != "export"), overlays, flags)
        elif command == "export":
            raise UserError("export needs --run_dir.")
        else:
            run_dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        parsed = _parse(command, layers, flags, run_dir)
        if checkpoint is None:
            log.info("Without --run_dir, this uses the weights that a new run would start from.")
        if command == "export" and checkpoint is not None:
            _export(
                parsed,
                checkpoint,
                Path(parsed.config.out or run_dir / getattr(parsed.model, "EXPORT_NAME", "export")).expanduser(),
            )
            return
        _prepare(parsed, command)
        options = {} if command == "predict" else {"verbose": False}
        results = getattr(parsed.trainer, command)(
            parsed.model, datamodule=parsed.datamodule, ckpt_path=checkpoint, weights_only=True, **options
        )
    if parsed.trainer.is_global_zero:
        for result in results or []:
            print(printable(_table(result) if isinstance(result, dict) else str(result)))


def _table(metrics: dict[str, float]) -> str:
    """Headline figures last, where the eye lands."""
    width = max(map(len, metrics), default=0)
    names = sorted(metrics, key=lambda name: (name.count("/") < 2, name))
    return "\n".join(f"{name:<{width}}  {metrics[name]:.{0 if metrics[name].is_integer() else 4}f}" for name in names)


def _export(parsed: Parsed, path: Path, folder: Path) -> None:
    if not hasattr(parsed.model, "export"):
        raise UserError(f"{type(parsed.model).__name__} has no export method.")
    checkpoint = checkpoints.load(path)
    parsed.model.on_load_checkpoint(checkpoint)
    parsed.model.load_state_dict(checkpoint["state_dict"])
    parsed.model.export(folder)
    log.info("Exported step %d to %s.", checkpoint["global_step"], folder)
