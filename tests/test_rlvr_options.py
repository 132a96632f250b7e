"""Schedules, loss normalisations and `top_p`, on answers that are written out here."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Trainer
from support import assert_same_run, rows_of, spawn
from tiny_models import untrained

from selftaught.datamodules import Experience
from selftaught.errors import UserError
from selftaught.lightning_modules import RLVR
from selftaught.reasoning import Batched, Request
from selftaught.reasoning.policy.log_probs import log_probs_of, nucleus
from selftaught.reasoning.policy.model import Policy
from selftaught.reasoning.policy.objective import AnswerBatch, Group
from selftaught.reasoning.policy.schedule import Schedule

pytestmark = pytest.mark.quick
# Each group's answers, as their length and their advantage.
STEP = [[(1, 2.0), (3, -1.0)], [(2, 1.0)], [(4, 0.5), (2, -2.0)]]


class Written(Experience):
    """Deals `STEP` out among each step's batches and ranks. Every ratio is clipped to 1, so the loss is known."""

    BATCH = AnswerBatch

    def __init__(self, total_steps: int | None = 6, top_p: float = 1.0):
        super().__init__(total_steps)
        self.top_p = top_p

    def next_batch(self, rng):
        trainer, groups = self.attached, []
        parts = trainer.world_size * trainer.accumulate_grad_batches
        for answers in STEP[(self.cursor * trainer.world_size + trainer.global_rank) % parts :: parts]:
            advantages = torch.tensor([value for length, value in answers for _ in range(length)])
            groups.append(Group([5, 6], [[7] * length for length, _ in answers], -20 * advantages.sign(), advantages))
        return AnswerBatch(groups, 12, 1.0, step_answers=5, max_new_tokens=10)

    def feed_back(self):
        pass

    def val_dataloader(self):
        return []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(untrained(tmp_path_factory.mktemp("model"), initializer_range=0.3))


@pytest.fixture
def fit(folder):
    fit = ["fit", "--model", "RLVR", "--model.name", folder, "--data", "test_rlvr_options.Written"]
    fit += ["--model.clip_low", 0, "--model.clip_high", 0, "--model.lr", 0.01, "--model.entropy_coefficient", 1e-7]
    return [*fit, "--trainer.accelerator", "cpu", "--trainer.log_every_n_steps", 1, "--seed_everything", 0]


def column(run_dir, name):
    return [float(row[name]) for row in rows_of(run_dir) if row.get(name)]


LOSSES = {"dapo": 1 / 12, "grpo": -0.5 / 5, "dr_grpo": 1 / 50}


@pytest.mark.parametrize("normalization", LOSSES)
@pytest.mark.parametrize("batches", [1, 4])
def test_the_loss_of_each_normalisation(cli, fit, normalization, batches):
    fit += ["--model.normalization", normalization, "--trainer.accumulate_grad_batches", batches]
    cli(*fit, "--data.total_steps", 1, "--run_dir", "a")
    assert column("a", "train/loss") == pytest.approx([LOSSES[normalization]], abs=1e-5)
    assert column("a", "train/clip_fraction") == pytest.approx([1])


@pytest.mark.slow
def test_two_ranks_normalise_as_one(fit):
    fit += ["--model.normalization", "grpo", "--trainer.accumulate_grad_batches", 2, "--data.total_steps", 1]
    spawn(*fit, "--config", "ddp", "--trainer.devices", 2, "--run_dir", "a")
    assert column("a", "train/loss") == pytest.approx([LOSSES["grpo"]], abs=1e-5)


def test_the_shapes_of_schedules():
    def factors(*settings):
        return [Schedule(*settings).factor(step, 6, None) for step in range(6)]

    assert factors("constant", 4, 0) == [0.25, 0.5, 0.75, 1, 1, 1]
    assert factors("linear", 2, 0.2) == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4])
    assert factors("cosine", 3, 0) == pytest.approx([1 / 3, 2 / 3, 1, 1, 0.75, 0.25])
    assert Schedule("linear", 0, 0.5).factor(99, None, 0.5) == 0.75


def test_a_schedule_resumes_and_branches(cli, fit):
    fit += ["--model.lr_schedule", "linear", "--model.warmup_steps", 2]
    cli(*fit, "--run_dir", "whole")
    assert column("whole", "train/lr") == pytest.approx([0.005, 0.01, 0.01, 0.0075, 0.005, 0.0025])
    cli(*fit, "--run_dir", "paused", "--trainer.max_steps", 4)
    constant = ["--model.lr_schedule", "constant", "--model.warmup_steps", 0, "--model.final_lr_ratio", 0.1]
    assert "has no effect" in cli("fit", "--branch_from", "paused", "--run_dir", "branch", *constant).err
    assert column("branch", "train/lr")[-2:] == pytest.approx([0.01, 0.01])
    cli(*fit, "--run_dir", "paused")
    assert_same_run("whole", "paused")
    assert "needs a run that ends" in cli(*fit, "--run_dir", "b", "--data.total_steps", "null", status=2).err


def test_a_misspelt_choice_is_refused():
    with pytest.raises(UserError, match="one of dapo, grpo, dr_grpo"):
        RLVR(normalization="drgrpo")


@given(st.integers(0, 99), st.sampled_from([3, 256, 900]), st.floats(0.01, 0.99), st.sampled_from([0.3, 4]))
def test_the_nucleus_is_the_fewest_tokens_that_reach_top_p(seed, size, top_p, spread):
    probs = (spread * torch.randn(4, size, generator=torch.Generator().manual_seed(seed))).softmax(-1)
    for row, kept in zip(probs, nucleus(probs, top_p), strict=True):
        assert row[kept].sum() - row[kept].min() - 1e-5 < top_p < row[kept].sum() + 1e-5
        assert (row[~kept] < row[kept].min()).all()


def test_a_token_that_has_left_the_nucleus_widens_it():
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    found, _ = log_probs_of(logits, torch.tensor([0, 0]), torch.tensor([1, 3]), 1.0, False, 0.7)
    assert found.tolist() == pytest.approx([math.log(0.3 / 0.8), math.log(0.05 / 0.85)])


def test_top_p_samples_the_nucleus_with_ratios_of_one(folder):
    policy, whole = Policy(folder), Request([5, 6], 4, 6, 0.7, (), 0)
    requests = [whole, whole._replace(top_p=0.6, samples=2000, max_new_tokens=1), whole._replace(top_p=0.6)]
    done = Batched().generate(policy, requests, lambda share: None)
    [alone] = Batched().generate(policy, [whole], lambda share: None)
    assert [each.tokens for each in done[0]] == [each.tokens for each in alone]
    probs = (policy.model(torch.tensor([[5, 6]])).logits[:, -1] / 0.7).softmax(-1)
    assert {each.tokens[0] for each in done[1]} == set(nucleus(probs, 0.6)[0].nonzero().flatten().tolist())
    scored = policy([([5, 6], [each.tokens for each in done[2]])], 0.7, top_p=0.6).log_probs
    assert scored.tolist() == pytest.approx([value for each in done[2] for value in each.log_probs], abs=2e-3)


def test_a_generator_that_knows_no_top_p_is_refused_it(folder):
    class Older(Batched):
        def generate(self, policy, requests, report):
            raise AssertionError

    with pytest.raises(UserError, match="Older may ignore it"):
        Trainer(accelerator="cpu", logger=False).fit(RLVR(folder, generator=Older()), Written(top_p=0.9))
