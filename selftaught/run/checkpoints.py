"""The checkpoint format, and the folder that holds a run's checkpoints."""

import logging
import os
import pickle
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities import cloud_io

from selftaught.errors import UserError
from selftaught.files.class_paths import class_of, path_of
from selftaught.files.storage import replacing, sync

FORMAT_VERSION = 1
HEADER = "selftaught"
"""The key of our part of a checkpoint, which docs/architecture.md lists."""

log = logging.getLogger(__name__)
_STEP_NAME = re.compile(r"step-(\d+)\.ckpt")


class DamagedCheckpointError(UserError):
    """The file is cut short, or is no checkpoint."""


def header(checkpoint: dict[str, Any], module: object = None) -> dict[str, Any]:
    """Our part of a checkpoint that is being saved, stamped with the format version and the module's class."""
    own = checkpoint.setdefault(HEADER, {"format": FORMAT_VERSION})
    if module is not None:
        own.update(module=class_of(module).__name__, class_path=path_of(class_of(module)))
    return own


def early_stop(callbacks: Iterable[dict[str, Any]]) -> str | None:
    """Why `EarlyStopping` ended the run, if the callbacks' states show that it did."""
    stops = (state for state in callbacks if isinstance(state, dict) and state.get("stopping_reason_message"))
    reasons = (state["stopping_reason_message"].removesuffix(" Signaling Trainer to stop.") for state in stops)
    return next((f"EarlyStopping ended it. {reason}" for reason in reasons), None)


def check_format(checkpoint: dict[str, Any], name: object = "The checkpoint") -> None:
    version = checkpoint.get(HEADER, {}).get("format", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise UserError(
            f"{name} has format {version}, and this selftaught reads up to {FORMAT_VERSION}. Upgrade selftaught."
        )


def section(checkpoint: dict[str, Any], key: str, module: str) -> dict[str, Any]:
    """What `module` stored under `key`."""
    check_format(checkpoint)
    if key not in checkpoint:
        author = checkpoint.get(HEADER, {}).get("module", "another module")
        raise UserError(f"The checkpoint was saved by {author}, not by {module}.")
    return checkpoint[key]


def load(path: Path) -> dict[str, Any]:
    """Open a checkpoint without running code from it. Tensors are read only when used."""
    if not path.is_file():
        raise UserError(f"There is no checkpoint at {path}.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds objects other than tensors and primitives, so it is not loaded.") from error
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (RuntimeError, OSError, EOFError, ValueError) as error:
        raise DamagedCheckpointError(f"{path} is cut short or is not a checkpoint.") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise DamagedCheckpointError(f"{path} is not a Lightning checkpoint.")
    check_format(checkpoint, path)
    return checkpoint


def peek(source: Any, weights_only: bool | None) -> dict[str, Any]:
    """From a path, a URL or an open file, as Lightning's `load_from_checkpoint` takes them."""
    if weights_only is not False and isinstance(source, str | Path) and "://" not in str(source):
        return load(Path(source).expanduser())
    checkpoint = cloud_io._load(source, map_location="cpu", weights_only=weights_only)
    if hasattr(source, "seek"):
        source.seek(0)
    return checkpoint


def locate(path: str | Path) -> Path:
    """The checkpoint that a user means by a file or by a run directory."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return path
    if (newest := CheckpointFolder(path).newest()) is None:
        raise UserError(f"{path} holds no checkpoint. Name a run directory that `fit` has saved to, or a .ckpt file.")
    return newest


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _link_or_copy(source: Path, path: Path) -> None:
    with replacing(path) as temporary:
        try:
            os.link(source, temporary)
        except OSError:
            shutil.copyfile(source, temporary)


def _step_of(path: Path) -> int:
    try:
        return load(path)["global_step"]
    except DamagedCheckpointError:
        return 0


class CheckpointFolder:
    """A run's `checkpoints/`: `step-N.ckpt` files, each whole, and `last.ckpt`, a link to the newest."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "checkpoints"
        self.last = self.path / "last.ckpt"
        self.staging = self.path / "saving.partial"

    def by_step(self) -> dict[int, Path]:
        matches = (_STEP_NAME.fullmatch(path.name) for path in self.path.glob("step-*.ckpt"))
        return dict(sorted((int(match[1]), self.path / match[0]) for match in matches if match))

    def _path_of(self, step: int) -> Path:
        return self.path / f"step-{step:08d}.ckpt"

    def candidates(self) -> list[Path]:
        """Newest first. `last.ckpt` counts by itself in a copy of the run that holds nothing else."""
        return list(reversed(self.by_step().values())) or ([self.last] if self.last.exists() else [])

    def newest(self) -> Path | None:
        """The newest checkpoint that opens."""
        candidates = self.candidates()
        for path in candidates:
            try:
                load(path)
            except DamagedCheckpointError as error:
                log.warning("%s Trying the one before.", error)
            else:
                return path
        if candidates:
            raise UserError(f"No checkpoint in {self.path} opens. Restore one, or start a new run directory.")
        return None

    def publish(self, step: int, keep: int | None, milestone: str | None = None) -> None:
        """Give the staged checkpoint its name, and drop all but the newest `keep`. A milestone's name stays."""
        path = self._path_of(step)
        sync(self.staging)
        if milestone is not None:
            _link_or_copy(self.staging, self.path / f"{milestone}.ckpt")
        os.replace(self.staging, path)
        self.link_last(path)
        for old in list(self.by_step().values())[: -keep if keep else 0]:
            _remove(old)

    def link_last(self, path: Path) -> None:
        if path == self.last:
            return
        with replacing(self.last, durable=False) as temporary:
            try:
                temporary.symlink_to(path.name)
            except OSError:  # some mounted stores have no links
                shutil.copyfile(path, temporary)

    def discard_partial(self) -> None:
        for leftover in self.path.glob("*.partial"):
            _remove(leftover)

    def rewind(self, step: int, source: Path | None = None, milestones: str | None = None) -> None:
        """Set aside checkpoints after `step`, which belong to a course that the run has left.

        `source` holds `step`, and `milestones` is a glob for the lasting checkpoints.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        self.discard_partial()
        if step and source is not None and source.is_file() and step not in self.by_step():
            _link_or_copy(source.resolve(), self._path_of(step))  # or a kill would now find nothing to resume
        lasting = [(_step_of(path), path) for path in self.path.glob(milestones)] if milestones else []
        for later, path in [*lasting, *self.by_step().items()]:
            if later > step:
                os.replace(path, path.with_suffix(".superseded"))
        if current := self.by_step().get(step):
            self.link_last(current)
