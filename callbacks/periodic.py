"""The base of callbacks that act every so many environment steps."""

from abc import ABC, abstractmethod
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from selftaught.errors import UserError, require_at_least
from selftaught.files.class_paths import Recorded
from selftaught.rl.protocols import Episodic
from selftaught.run import loop


def episodic_data(trainer: Trainer, callback: Callback) -> Episodic:
    data = trainer.datamodule  # type: ignore[attr-defined]
    if not isinstance(data, Episodic):
        raise UserError(f"{type(callback).__name__} needs a DataModule that plays episodes, such as Rollouts.")
    return data


class EveryEnvSteps(Recorded, Callback, ABC):
    """Acts once the rollout that passed the mark has been trained on, and at the end of the run."""

    def __init__(self, every_n_env_steps: int) -> None:
        require_at_least(1, every_n_env_steps=every_n_env_steps)
        self.every_n_env_steps = every_n_env_steps
        self._acted_at = 0

    @abstractmethod
    def act(self, trainer: Trainer, pl_module: LightningModule, data: Episodic) -> None: ...

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._data = episodic_data(trainer, self)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        data, every = self._data, self.every_n_env_steps
        if data.between_rollouts and (data.env_steps // every > self._acted_at // every or loop.finished(trainer)):
            self._acted_at = data.env_steps
            self.act(trainer, pl_module, data)

    def state_dict(self) -> dict[str, Any]:
        return {"acted_at": self._acted_at}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._acted_at = state_dict["acted_at"]
