"""The shared loop in a user's script, on modules that are not ours. These fail if Lightning's private state changes."""

import os
import signal
import uuid
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping
from support import Regressor, Walk, assert_same_run, checkpoint_of, rows_of
from torch.utils.data import DataLoader

from selftaught import RunDirectory, UserError
from selftaught.callbacks import DivergenceGuard, Preemption
from selftaught.errors import DivergenceError
from selftaught.run import loop

pytestmark = pytest.mark.quick
QUIET = {"accelerator": "cpu", "enable_progress_bar": False}
BARE = {**QUIET, "logger": False, "enable_checkpointing": False, "enable_model_summary": False}


class StopAt(Callback):
    """Asks to stop during one batch, wherever in an optimiser step that is."""

    def __init__(self, batch):
        self.batch = batch

    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop |= trainer.fit_loop.total_batch_idx == self.batch


def walk(path, data=None, every=3, **arguments):
    seed_everything(3, verbose=False)
    run = RunDirectory(path, every_n_train_steps=every)
    trainer = run.trainer(**QUIET | arguments)
    trainer.fit(Regressor(), datamodule=data or Walk(), ckpt_path=run.checkpoint())
    return trainer


@pytest.mark.slow
@settings(max_examples=25)
@given(
    accumulate=st.integers(1, 3),
    log_every=st.integers(1, 4),
    validate_every=st.integers(1, 9),
    epoch_steps=st.sampled_from([None, 4, 5]),
    pauses=st.lists(st.tuples(st.integers(1, 11), st.booleans()), min_size=1, max_size=4).map(sorted),
)
def test_any_chain_of_pauses_equals_running_through(accumulate, log_every, validate_every, epoch_steps, pauses):
    through, paused = (Path(uuid.uuid4().hex) for _ in range(2))
    options = {
        "accumulate_grad_batches": accumulate,
        "log_every_n_steps": log_every,
        "val_check_interval": validate_every,
        "limit_train_batches": epoch_steps and epoch_steps * accumulate,
    }
    walk(through, **options)
    for step, by_callback in dict(pauses).items():
        stop = {"callbacks": StopAt((step - 1) * accumulate)} if by_callback else {"max_steps": step}
        walk(paused, **options, **stop)
        assert checkpoint_of(paused)["global_step"] == step
    walk(paused, **options)
    assert_same_run(through, paused)


def test_a_plain_module_resumes_at_the_ends_of_epochs():
    def train(path, epochs):
        seed_everything(0, verbose=False)
        run, loader = RunDirectory(path), DataLoader(torch.arange(12.0).view(6, 2), batch_size=2)
        trainer = run.trainer(**QUIET, max_epochs=epochs, check_val_every_n_epoch=1, log_every_n_steps=2)
        trainer.fit(Regressor(), loader, loader, ckpt_path=run.checkpoint())

    train("through", 4)
    for epochs in range(1, 5):
        train("paused", epochs)
    assert_same_run("through", "paused")
    assert [row["step"] for row in rows_of("paused") if row["val/loss"]] == ["0", "3", "6", "9", "12"]


def test_a_plain_trainer_ends_with_the_budget_and_a_finished_run_stays_so():
    seed_everything(3, verbose=False)
    module, trainer = Regressor(), Trainer(**BARE)
    trainer.fit(module, datamodule=Walk())
    assert trainer.global_step == 12
    walk("run")
    assert walk("run").global_step == 12
    assert torch.equal(checkpoint_of("run")["state_dict"]["layer.weight"], module.layer.weight)


def test_the_position_that_loop_reports():
    seen = []

    class Watch(Callback):
        def on_train_batch_end(self, trainer, *args):
            facts = (loop.ends_step, loop.step_is_logged, loop.logged_step, loop.validation_follows)
            seen.append(tuple(int(fact(trainer)) for fact in facts))
            assert loop.unwritten_metrics(trainer).keys() == {"train/loss", "epoch"}

    walk("run", callbacks=Watch(), accumulate_grad_batches=2, log_every_n_steps=2, val_check_interval=3, max_steps=2)
    assert seen == [(0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 1, 1), (1, 1, 1, 0)]


def test_state_survives_renaming_the_datamodule():
    class Renamed(Walk):
        pass

    walk("through")
    walk("run", max_steps=5)
    walk("run", Renamed())
    assert_same_run("through", "run")


def test_early_stopping_ends_with_a_checkpoint():
    stopper = EarlyStopping("val/loss", min_delta=100, patience=1, check_on_train_epoch_end=False)
    walk("run", every=100, callbacks=stopper, val_check_interval=2)
    assert checkpoint_of("run")["global_step"] == 4


def test_the_last_two_checkpoints_are_kept():
    walk("run")
    assert sorted(os.listdir("run/checkpoints")) == ["last.ckpt", "step-00000009.ckpt", "step-00000012.ckpt"]


def test_a_script_cannot_overwrite_a_run_by_forgetting_to_resume():
    walk("run", max_steps=4, log_every_n_steps=1)
    with pytest.raises(UserError, match="already holds a run"):
        RunDirectory("run").trainer(**QUIET).fit(Regressor(), datamodule=Walk())
    assert len(rows_of("run")) == 5


def test_a_datamodule_feeds_one_run():
    data = Walk()
    walk("first", data, max_steps=4)
    with pytest.raises(UserError, match="already fed a run"):
        walk("second", data)


def test_a_second_job_on_a_live_run_is_refused():
    live = RunDirectory("run")
    live.claim()
    with pytest.raises(UserError, match="Another job"):
        walk("run")
    live.release()
    assert walk("run").global_step == 12


def test_throughput_of_a_plain_module():
    walk("run", log_every_n_steps=4)
    header, *rows = (line.split(",") for line in Path("run/metrics.csv").read_text().splitlines())
    for name in ("throughput/steps_per_second", "throughput/peak_memory_mib"):
        assert [float(row[header.index(name)]) > 0 for row in rows[1:]] == [True] * 3


def test_preemption_saves_without_a_run_directory_and_restores_the_handlers(tmp_path):
    class Signal(Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == 4:
                signal.raise_signal(signal.SIGTERM)

    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit, match="143"):
        Trainer(**BARE, callbacks=[Signal(), Preemption()]).fit(Regressor(), datamodule=Walk())
    assert torch.load(tmp_path / "preempted.ckpt", weights_only=True)["global_step"] == 5
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == before


def test_the_guard_sees_weights_that_the_loss_does_not():
    module = Regressor()
    module.unused = torch.nn.Parameter(torch.tensor(float("inf")))
    with pytest.raises(DivergenceError, match=r"step 1: the weights are not finite.*no earlier checkpoint"):
        Trainer(**BARE, callbacks=DivergenceGuard()).fit(module, datamodule=Walk())
