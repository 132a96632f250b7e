"""Gives W&B and TensorBoard what numbers cannot: tables, GIFs and a sensible axis."""

import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from selftaught.errors import require_at_least
from selftaught.files.class_paths import Recorded
from selftaught.machine.console import printable
from selftaught.run import loop
from selftaught.run.exhibits import Exhibit, Exhibitor, Table
from selftaught.run.protocols import Budgeted, Counted, Placed
from selftaught.run.trackers import Wandb


class Tracking(Recorded, Callback):
    """Logs the `exhibits` of the module and of the DataModule, where they have that method, as `media/NAME`.

    Args:
        times: How often in a run, evenly over its budget. The last is at its end.
        every_n_steps: Takes the place of `times`. A run without an end has 1,000 by default.
    """

    def __init__(self, times: int = 5, every_n_steps: int | None = None) -> None:
        require_at_least(1, times=times, every_n_steps=every_n_steps)
        self.times = times
        self.every_n_steps = every_n_steps
        self._shown = 0
        self._ours: list[Wandb] = []

    def _due(self, trainer: Trainer) -> int:
        """How many showings the run has reached."""
        data = trainer.datamodule  # type: ignore[attr-defined]
        if self.every_n_steps is None and isinstance(data, Budgeted) and data.progress is not None:
            return min(self.times - 1, int(data.progress * self.times)) + loop.finished(trainer)
        return trainer.global_step // (self.every_n_steps or 1000) + loop.finished(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._shown = self._due(trainer)
        self._ours = [logger for logger in trainer.loggers if isinstance(logger, Wandb)]
        for logger in self._ours:
            logger.position = _position(trainer)
            logger.begin(next(iter(logger.position), None))

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        for logger in self._ours:
            logger.flush()
            logger.position = _position(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if not loop.ends_step(trainer) or self._shown >= (due := self._due(trainer)):
            return
        self._shown = due
        self._scratch = tempfile.TemporaryDirectory()  # kept, since W&B reads a file only when its row is written
        for owner in (pl_module, trainer.datamodule):  # type: ignore[attr-defined]
            exhibits = owner.exhibits(Path(self._scratch.name)) if isinstance(owner, Exhibitor) else {}
            for name, exhibit in exhibits.items() if trainer.is_global_zero else ():
                _show(trainer, f"media/{name}", exhibit)


def _position(trainer: Trainer) -> dict[str, float]:
    data = trainer.datamodule  # type: ignore[attr-defined]
    placed = isinstance(data, Placed) and isinstance(data.position, Mapping)  # a user's own may be anything
    places = data.position if placed else data.consumed if isinstance(data, Counted) else {}
    return {f"train/{name}": value for name, value in list(places.items())[:1]}


def _show(trainer: Trainer, name: str, exhibit: Exhibit) -> None:
    step = loop.logged_step(trainer)
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.log_metrics({name: _for_wandb(exhibit)}, step)
        elif isinstance(logger, TensorBoardLogger) and isinstance(exhibit, Table):
            logger.experiment.add_text(name, _as_text(exhibit), step)
        elif isinstance(logger, TensorBoardLogger):
            _add_gif(logger, name, exhibit, step)  # type: ignore[arg-type]


def _for_wandb(exhibit: Exhibit) -> Any:
    import wandb

    if isinstance(exhibit, Path):
        return wandb.Video(str(exhibit), format="gif")
    rows = [[printable(cell) if isinstance(cell, str) else cell for cell in row] for row in exhibit.rows]
    return wandb.Table(list(exhibit.columns), rows)


def _as_text(table: Table) -> str:
    """TensorBoard reads Markdown, in which only a block of code stays as it is."""
    rows = ("\n".join(f"{name}: {cell}" for name, cell in zip(table.columns, row, strict=True)) for row in table.rows)
    return textwrap.indent(printable("\n\n".join(rows)), "    ")


def _add_gif(logger: TensorBoardLogger, name: str, path: Path, step: int) -> None:
    """`add_video` would need moviepy, to make the GIF that is already here."""
    from PIL import Image
    from tensorboard.compat.proto.summary_pb2 import Summary

    with Image.open(path) as gif:
        image = Summary.Image(height=gif.height, width=gif.width, colorspace=3, encoded_image_string=path.read_bytes())
    logger.experiment.file_writer.add_summary(Summary(value=[Summary.Value(tag=name, image=image)]), step)
