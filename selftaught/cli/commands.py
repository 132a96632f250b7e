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

from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from selftaught.callbacks.preemption import Preempted
from selftaught.cli import configs, settings
from selftaught.cli.parser import Parsed
from selftaught.cli.ranks import is_first_rank, started_with_others
from selftaught.errors import UserError
from selftaught.files.storage import cache_root
from selftaught.lightning_modules.base import Learner
from selftaught.machine.console import printable
from selftaught.run import checkpoints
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
        if (stored := run_dir / settings.FILE).is_file() and not any(map(_is_recipe, layers)):
            layers.insert(0, configs.read(stored))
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
    step, finished = 0, False
    if start is not None:
        checkpoint = checkpoints.load(start)
        step, finished = checkpoint["global_step"], checkpoint.get(checkpoints.HEADER, {}).get("finished", False)
        if not start.absolute().parent.resolve().is_relative_to(run_dir.resolve()):
            raise UserError(f"{start} is not in the run directory. To start a new run from it, use --model.init_from.")
        if "lr_schedulers" not in checkpoint:
            raise UserError(f"{start} holds weights only. To start a new run from it, use --model.init_from.")
        del checkpoint
    stored = run_dir / settings.FILE
    if stored.is_file() and not any(_is_recipe(layer) for layer in layers):
        layers.insert(0, settings.for_resuming(configs.read(stored), step))

    parsed = _parse(command, layers, flags, run_dir)
    if parsed.trainer.fast_dev_run:  # type: ignore[attr-defined]
        _rehearse(layers, flags)
        return
    current, changeable = parsed.settings(), set()
    for key, part in (("model", parsed.model), ("data", parsed.datamodule)):
        settings.make_paths_absolute(current.get(key) or {}, getattr(part, "PATHS", ()))
        changeable |= {f"{key}.{name}" for name in getattr(part, "CHANGEABLE", ())}
    if start is not None and stored.is_file():
        settings.require_unchanged(configs.read(stored), current, changeable, run_dir)
    resume = f"Resume it with: selftaught fit --run_dir {shlex.quote(str(run_dir))}"
    if start is not None and (finished or 0 <= parsed.trainer.max_steps <= step):
        if start == folder.newest() and folder.last.resolve() != start.resolve() and is_first_rank():
            folder.link_last(start)  # a kill came between the save and the link
        state = "has finished" if finished else "has reached max_steps"
        log.info("The run in %s %s, at step %d. There is nothing to do.", run_dir, state, step)
        return

    _prepare(parsed, "fit")
    if is_first_rank():
        parsed.run.claim()
        if start is None or not stored.is_file():
            settings.save(current, run_dir)
    log.info("%s", f"Resuming {run_dir} from step {step}." if start else f"Training in {run_dir}. {resume}")
    parsed.trainer.callbacks.append(settings.SaveOnStart(current, run_dir))  # type: ignore[attr-defined]
    try:
        parsed.trainer.fit(parsed.model, datamodule=parsed.datamodule, ckpt_path=start, weights_only=True)
    except Preempted:
        log.info("Saved step %d. %s", parsed.trainer.global_step, resume)
        raise
    if isinstance(parsed.datamodule, Budgeted) and not parsed.datamodule.finished:
        log.info("Paused at step %d. %s", parsed.trainer.global_step, resume)
    else:
        log.info(
            "Finished at step %d. Score it with: selftaught test --run_dir %s", parsed.trainer.global_step, run_dir
        )


def _rehearse(layers: list[configs.Layer], flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        parsed = _parse("fit", layers, flags, Path(scratch))
        _prepare(parsed, "fit")
        parsed.trainer.fit(parsed.model, datamodule=parsed.datamodule)
    log.info("fast_dev_run went through. Nothing was kept.")


def _run_dir_of(given: argparse.Namespace) -> Path:
    if given.run_dir:
        return Path(given.run_dir).expanduser()
    for folder in Path(given.ckpt_path).expanduser().absolute().parents:
        if (folder / settings.FILE).is_file() and checkpoints.CheckpointFolder(folder).path.is_dir():
            return folder
    raise UserError(f"{given.ckpt_path} is not in a run directory. Name its run with --run_dir.")


def _is_recipe(layer: configs.Layer) -> bool:
    return isinstance(layer.get("model"), dict) and "class_path" in layer["model"]


def _evaluate(command: str, given: argparse.Namespace, layers: list[configs.Layer], flags: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        checkpoint = None
        if given.run_dir or given.ckpt_path:
            run_dir = _run_dir_of(given)
            if not (run_dir / settings.FILE).is_file():
                raise UserError(f"{run_dir} is not a run directory of this command: it has no {settings.FILE}.")
            checkpoint = checkpoints.locate(given.ckpt_path or run_dir)
            checkpoints.load(checkpoint)
            # The run's own settings describe its weights better than the recipe that it started from.
            overlays = [layer for layer in layers if not _is_recipe(layer)]
            layers = [settings.for_evaluating(configs.read(run_dir / settings.FILE)), *overlays]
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
    step = _load_weights(parsed.model, path)
    parsed.model.export(folder)
    log.info("Exported step %d to %s.", step, folder)


def _load_weights(module: LightningModule, path: Path) -> int:
    checkpoint = checkpoints.load(path)
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"])
    return checkpoint["global_step"]


def trained_module(where: Path) -> LightningModule:
    """The module of a run directory or of one of its checkpoints, on the CPU."""
    _quieten_lightning()
    sys.path.append(os.getcwd())
    checkpoints.load(path := checkpoints.locate(where))
    run_dir = _run_dir_of(argparse.Namespace(run_dir=None, ckpt_path=path))
    module = _parse("test", [settings.for_evaluating(configs.read(run_dir / settings.FILE))], [], run_dir).model
    _load_weights(module, path)
    return module
