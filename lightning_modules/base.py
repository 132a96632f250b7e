"""What every LightningModule here does besides its loss: it meets its DataModule, builds, logs, saves and loads."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from selftaught.errors import UserError
from selftaught.run import checkpoints, loop
from selftaught.strategies import shards
from selftaught.strategies.base import require_supported


class Learner(LightningModule):
    """The network is built late, once the DataModule knows its inputs and a strategy can shard it."""

    CHECKPOINT_KEY: ClassVar[str]
    NETWORK: ClassVar[str] = "policy"
    """The attribute that `_build` sets."""
    BATCH: ClassVar[type]
    """What `training_step` takes. A DataModule that makes these has the same `BATCH`."""
    FED_BY: ClassVar[str]
    """The name of such a DataModule."""
    CHANGEABLE: ClassVar[tuple[str, ...]] = ("init_from",)
    """Settings that may differ when a run resumes."""
    PATHS: ClassVar[tuple[str, ...]] = ("init_from",)
    """Settings that a run's config stores as absolute paths, where they name something on disk."""

    def __init__(self, init_from: str | None) -> None:
        super().__init__()
        self.init_from = init_from
        self._step_figures: list[Tensor] = []

    def _build(self, saved: dict[str, Any] | None) -> None:
        """Make the network, for the DataModule or else for what `_essentials` gave to a checkpoint."""
        raise NotImplementedError

    def _essentials(self) -> dict[str, Any]:
        """What `_build` needs besides the settings."""
        raise NotImplementedError

    def _starting_weights(self, path: Path) -> dict[str, Tensor]:
        checkpoint = checkpoints.load(checkpoints.locate(path))
        checkpoints.section(checkpoint, self.CHECKPOINT_KEY, type(self).__name__)
        return checkpoint["state_dict"]

    @property
    def _built(self) -> bool:
        return hasattr(self, self.NETWORK)

    @property
    def source(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def require_data(self, data: object) -> None:
        if getattr(data, "BATCH", None) is not self.BATCH:
            given = "none was given" if data is None else f"{type(data).__name__} makes other batches"
            raise UserError(f"{type(self).__name__} needs a DataModule such as {self.FED_BY}, and {given}.")

    def configure_callbacks(self) -> list[Any]:
        self.require_data(self.source)  # in the only hook that comes before the DataModule's own preparations
        return []

    def setup(self, stage: str) -> None:
        self.require_data(self.source)
        require_supported(self.trainer)

    def configure_model(self) -> None:
        if self._built or self._trainer is None:
            return
        self._build(None)
        if self.init_from is not None and not self.source.has_checkpoint:
            weights = self._starting_weights(Path(self.init_from).expanduser())
            shards.require_fit(self, weights, f"init_from ({self.init_from})")
            self.load_state_dict(weights)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.header(checkpoint)
        checkpoint[self.CHECKPOINT_KEY] = self._essentials()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoints.section(checkpoint, self.CHECKPOINT_KEY, type(self).__name__)
        if not self._built:
            self._build(saved)
        shards.require_fit(self, checkpoint["state_dict"], "The checkpoint")

    def _log_step(self, figures: dict[str, Tensor], add_up: bool = False) -> dict[str, float]:
        """Log, and return, each figure's mean or sum over the step's batches and ranks, once the step's row is due."""
        self._step_figures.append(torch.stack([each.detach().float() for each in figures.values()]))
        if not loop.ends_step(self.trainer):
            return {}
        batches, self._step_figures = self._step_figures, []
        if not loop.step_is_logged(self.trainer):
            return {}
        everyone = loop.gather(self.trainer, torch.stack(batches))
        row = dict(zip(figures, (everyone.sum if add_up else everyone.mean)((0, 1)).tolist(), strict=True))
        loop.log_row(self.trainer, row)
        return row

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        """The batch is the figures themselves, where scoring takes the DataModule's environments or sandbox."""
        loop.log_results(self, batch)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int) -> str:
        return str(batch)
