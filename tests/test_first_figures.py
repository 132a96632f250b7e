"""The validation at step 0, and the gradient norm."""

import math
from pathlib import Path

import pytest
import torch
import workloads
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from support import Regressor, Walk, assert_same_run, checkpoint_of, rows_of, same_weights, spawn, two_ranks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from selftaught import RunDirectory
from selftaught.callbacks import gradient_norm
from selftaught.datamodules import Experience

AXES = {"curriculum": "tokens", "mixture": "examples", "ppo": "env_steps", "reptile": "env_steps", "rlvr": "tokens"}


def column(run_dir, name):
    return {int(row["step"]): float(row[name]) for row in rows_of(run_dir) if row.get(name)}


def train(module, data=None, path="run", **options):
    run = RunDirectory(path)
    options = {"accelerator": "cpu", "log_every_n_steps": 1, "enable_progress_bar": False} | options
    run.trainer(**options).fit(module, datamodule=data, ckpt_path=run.checkpoint())


@pytest.mark.parametrize("name", workloads.PARAMS)
def test_step_0_scores_the_untrained_weights_and_changes_nothing_after_it(cli, request, name):
    fit = [*workloads.command(name, request), "--trainer.val_check_interval", 4, "--trainer.max_steps", 2]
    fit += {"rlvr": ["--data.rounds", 2, "--data.eval_samples", 1], "ppo": ["--data.eval_episodes", 10]}.get(name, [])
    cli(*fit, "--run_dir", "with")
    cli(*fit, "--run_dir", "without", "--trainer.num_sanity_val_steps", 0)
    first, *later = ({key: cell for key, cell in row.items() if cell} for row in rows_of("with"))
    assert same_weights("with", "without")
    assert later == [{key: cell for key, cell in row.items() if cell} for row in rows_of("without")]
    assert (first["step"], first[f"train/{AXES[name]}"]) == ("0", "0")
    assert list(column("with", "train/grad_norm")) == [1, 2]

    table = cli("validate", *fit[1:]).out
    scores = {key: float(cell) for key, cell in first.items() if key.startswith("val/")}
    printed = dict(line.replace("│", " ").split() for line in table.splitlines() if "val/" in line)
    printed |= {"val/trained_on": 1} if name == "rlvr" else {}  # of the run's problems, which `validate` does not know
    assert scores == pytest.approx({key: float(value) for key, value in printed.items()}, rel=1e-3, abs=1e-3) != {}
    if name == "ppo":
        assert float(first["eval/return_mean"]) == pytest.approx(scores["val/return_mean"])
        assert not Path("with/checkpoints/best.ckpt").exists()


class Worsening(Regressor):
    """Its untrained score is its best."""

    def __init__(self):
        super().__init__()
        self.validated_at = []

    def on_validation_start(self):
        self.validated_at.append(self.global_step)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", 0.0 if not self.global_step else 10 - self.global_step / 10)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val/loss"}}


def test_step_0_counts_for_no_monitor_reaches_trackers_and_survives_a_resume_without_recurring():
    def fit(path, **options):
        torch.manual_seed(0)
        best = ModelCheckpoint(f"{path}/best", "{step}", monitor="val/loss")
        options |= {"callbacks": [EarlyStopping("val/loss", patience=1), best], "val_check_interval": 2}
        train(module := Worsening(), Walk(6), path, logger=TensorBoardLogger(path, "events", ""), **options)
        return module.validated_at

    assert fit("through") == [0, 2, 4, 6]
    assert fit("paused", max_steps=1) == [0]
    assert fit("paused") == [2, 4, 6]
    assert_same_run("through", "paused")
    assert column("paused", "val/loss") == pytest.approx({0: 0, 2: 9.8, 4: 9.6, 6: 9.4})
    assert [path.name for path in Path("through/best").iterdir()] == ["step=6.ckpt"]
    assert checkpoint_of("through")["optimizer_states"][0]["param_groups"][0]["lr"] == 0.05
    event = EventAccumulator("through/events").Reload().Scalars("val/loss")[0]
    assert (event.step, event.value) == (0, 0)


class Linear(LightningModule):
    """Its loss is the weights times a batch's mean row, so that row is its gradient, whatever the weights."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(size, 1, bias=False) for size in (2, 1))

    def layers_to_shard(self):
        return list(self.layers)

    def training_step(self, batch, batch_idx):
        return (self.layers[0](batch[:, :2]) + self.layers[1](batch[:, 2:])).float().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val/mean", batch.mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Counting(Experience):
    """Batch n of rank r is [n, 4r, 2]. 16 bits hold these and their means exactly."""

    def __init__(self, total_steps: int = 4):
        super().__init__(total_steps)

    def next_batch(self, rng):
        return torch.tensor([[self.cursor, 4.0 * self.attached.global_rank, 2]])

    def val_dataloader(self):
        return [DataLoader(torch.arange(4.0)), DataLoader(torch.full([2], 7.0))]


def norms(accumulated, ranks, steps=(2, 4)):
    means = {step: (step - 1) * accumulated + (accumulated - 1) / 2 for step in steps}
    return pytest.approx({step: math.hypot(mean, 2 * (ranks - 1), 2) for step, mean in means.items()})


def validated_first(run_dir):
    return [column(run_dir, f"val/mean/dataloader_idx_{number}").get(0) for number in (0, 1)]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3"])
def test_both_on_two_ranks(strategy):
    fit = ["fit", "--model", f"{__name__}.Linear", "--data", f"{__name__}.Counting", *two_ranks(strategy)]
    fit += ["--trainer.accelerator", "cpu", "--trainer.accumulate_grad_batches", 2, "--trainer.log_every_n_steps", 2]
    spawn(*fit, "--trainer.gradient_clip_val", 0.01, "--trainer.precision", "bf16-mixed", "--run_dir", "run")
    assert column("run", "train/grad_norm") == norms(accumulated=2, ranks=2)
    assert validated_first("run") == [1.5, 7]


@pytest.mark.parametrize(("batches", "figures"), [(3, [None, None]), (4, [1.5, 7])])
def test_a_sanity_check_is_logged_only_if_it_is_whole(batches, figures):
    train(Linear(), Counting(), num_sanity_val_steps=batches)
    assert validated_first("run") == figures


class Fused(Linear):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), fused=True)


class Manual(Linear):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.01)
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), 0.1) for layer in self.layers]


class Sparse(Linear):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Embedding(5, 3, sparse=True)])

    def training_step(self, batch, batch_idx):
        return (self.layers[0](torch.tensor([1, 1])) * batch).sum() / 2


@pytest.mark.parametrize(
    ("module", "precision", "options"),
    [
        (Linear, "32-true", {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01}),
        (Linear, "bf16-true", {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
        (Linear, "scaled", {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01}),
        (Fused, "scaled", {}),
        (Manual, "scaled", {}),
        (Sparse, "32-true", {}),
    ],
)
def test_the_norm_is_the_whole_steps_before_clipping_and_without_the_loss_scale(module, precision, options):
    scaled = {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))}
    options = options | (scaled if precision == "scaled" else {"precision": precision})
    train(module(), Counting(), log_every_n_steps=2, **options)
    assert column("run", "train/grad_norm") == norms(options.get("accumulate_grad_batches", 1), ranks=1)


def test_steps_that_nothing_reads_are_not_measured(monkeypatch):
    measured = []
    monkeypatch.setattr(gradient_norm, "_norm", lambda trainer, *args: measured.append(trainer.global_step + 1))
    train(Linear(), Counting(10), log_every_n_steps=4)
    assert measured == [1, 4, 8, 10]


class OwnName(Linear):
    def __init__(self, directly):
        super().__init__()
        self.directly = directly

    def on_before_optimizer_step(self, optimizer):
        if self.global_step % 3 == 0 and self.directly:
            self.logger.log_metrics({"train/grad_norm": -1}, self.global_step)
        elif self.global_step % 3 == 0:
            self.log("train/grad_norm", -1.0)


@pytest.mark.parametrize("directly", [False, True])
def test_a_module_keeps_the_name_also_after_a_resume(directly):
    train(OwnName(directly), Counting(), max_steps=1)
    train(OwnName(directly), Counting())
    assert set(column("run", "train/grad_norm").values()) == {-1}
