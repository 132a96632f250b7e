"""The general callbacks under a plain Trainer, on each workload and on a module that knows nothing of selftaught."""

import signal
from pathlib import Path

import pytest
import torch
import workloads
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from selftaught import DivergenceError, Table
from selftaught.callbacks import DivergenceGuard, Preemption, Progress, Throughput, Tracking
from selftaught.cli import configs
from selftaught.cli.parser import Parsed
from selftaught.machine import console

pytestmark = pytest.mark.quick


class Plain(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def train_dataloader(self):
        return DataLoader(torch.rand(64, 2), batch_size=4)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def exhibits(self, scratch):
        return {"weights": Table(["bias"], [[self.layer.bias.item()]])}


class BeforeSecondStep(Callback):
    def __init__(self, happen):
        self.happen = happen

    def on_train_batch_start(self, trainer, pl_module, *args):
        if trainer.global_step == 1:
            self.happen(pl_module)


@pytest.fixture(params=[*workloads.PARAMS, "plain"])
def train(request):
    if request.param == "plain":
        module, data = Plain(), None
    else:
        words = [str(word) for word in workloads.command(request.param, request)[1:]]
        pairs = list(zip(words[::2], words[1::2], strict=True))
        layers = [configs.read(configs.find(value)) for flag, value in pairs if flag == "--config"]
        parsed = Parsed(
            "fit", layers, [f"{flag}={value}" for flag, value in pairs if flag != "--config"], Path("unused")
        )
        module, data = parsed.model, parsed.datamodule

    def fit(happen):
        general = [DivergenceGuard(), Preemption(), Progress(), Throughput(), Tracking(every_n_steps=1)]
        options = {"accelerator": "cpu", "enable_checkpointing": False, "log_every_n_steps": 1, "limit_val_batches": 0}
        logger = TensorBoardLogger("logs", "", "")
        Trainer(callbacks=[BeforeSecondStep(happen), *general], logger=logger, max_steps=3, **options).fit(
            module, datamodule=data
        )

    fit.name = request.param
    return fit


def test_a_run_is_shown_measured_tracked_and_saved_on_a_signal(train, capfd, monkeypatch):
    monkeypatch.setattr("selftaught.callbacks.progress._REFRESH_SECONDS", -1)  # two steps may be over within one
    monkeypatch.setattr(console, "_LINE_INTERVAL", 0)
    with pytest.raises(SystemExit, match="143"):
        train(lambda module: signal.raise_signal(signal.SIGTERM))
    assert torch.load("preempted.ckpt", weights_only=True)["global_step"] == 2
    assert "left" in capfd.readouterr().err
    events = EventAccumulator("logs").Reload()
    assert [each.value > 0 for each in events.Scalars("throughput/steps_per_second")] == [True, True]
    shown = [*events.Tags()["tensors"], *events.Tags()["images"]]
    assert any(tag.startswith("media/") for tag in shown) == (train.name != "reptile")  # whose toy has nothing to show


@pytest.mark.slow
def test_a_weight_that_is_not_finite_stops_the_run(train):
    with pytest.raises(DivergenceError, match="step 2"):
        train(lambda module: list(module.parameters())[-1].data.fill_(torch.nan))


def test_time_left_follows_the_recent_pace(capfd, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(console.time, "monotonic", lambda: clock[0])
    meter = console.Meter("Work")
    for percent in range(1, 61):
        clock[0] += 20 if percent == 1 else 1
        meter.update(percent / 100, at_once=True)
    assert capfd.readouterr().err.splitlines()[-1] == "Work  60%  0:00:40 left"
