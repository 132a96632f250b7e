"""Known answers for the estimators and the loss of RLVR."""

import math

import numpy as np
import pytest
import torch

from selftaught.reasoning.policy import advantages
from selftaught.reasoning.policy.advantages import Rewarded
from selftaught.reasoning.policy.generation import Completion
from selftaught.reasoning.policy.model import Scores
from selftaught.reasoning.policy.objective import Group, Objective

pytestmark = pytest.mark.quick


def group(rewards, lengths=None, kind="solve"):
    completions = [Completion([1] * n, [0.0] * n, False) for n in lengths or [1] * len(rewards)]
    return Rewarded(kind, [1], completions, rewards)


def test_reinforce_whitens_over_the_tokens_of_each_task_type():
    rollout = [group([1], [3]), group([1, -1], kind="deduction"), group([-1], [1])]
    long, other, short = advantages.task_relative(rollout)
    assert (list(long), list(short)) == (pytest.approx([0.5] * 3), pytest.approx([-1.5]))  # mean 0.5, variance 1
    assert list(other) == pytest.approx([0.5**0.5, -(0.5**0.5)])


def test_grpo_dr_grpo_and_rloo():
    rollout = [group([1, -0.5, -0.5], [2, 1, 1])]
    assert list(advantages.grpo(rollout)[0]) == pytest.approx(np.array([1, 1, -0.5, -0.5]) / (0.75**0.5 + 1e-6))
    assert list(advantages.dr_grpo(rollout)[0]) == pytest.approx([1, 1, -0.5, -0.5])
    assert list(advantages.rloo(rollout)[0]) == pytest.approx([1.5, 1.5, -0.75, -0.75])


@pytest.mark.parametrize(("gae_lambda", "returns"), [(1, [1, 1, -1]), (0, [0.5, 1, -1]), (0.5, [0.75, 1, -1])])
def test_the_critics_advantages(gae_lambda, returns):
    values = np.array([0.2, 0.5, 0.0])
    [estimate], [target] = advantages.gae([group([1, -1], [2, 1])], [values], gae_lambda)
    raw = returns - values
    assert list(target) == pytest.approx(returns)
    assert list(estimate) == pytest.approx((raw - raw.mean()) / raw.std(ddof=1))


@pytest.mark.parametrize("estimator", [advantages.task_relative, advantages.grpo, advantages.dr_grpo, advantages.rloo])
@pytest.mark.parametrize("rewards", [[0.1] * 3, [0.1 + 0.2, 0.3], [0.35] * 7])
def test_equal_rewards_have_exactly_no_advantage(estimator, rewards):
    assert not estimator([group(rewards)])[0].any()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "learns"),
    [
        (1, 2, -2, True),
        (1.5, 1, -1.28, False),
        (0.5, 1, -0.5, True),
        (0.5, -1, 0.8, False),
        (2, -1, 2, True),
        (9, -1, 3, False),
    ],
)
def test_the_clipped_loss(ratio, advantage, loss, learns):
    log_probs = torch.tensor([math.log(ratio) - 5], requires_grad=True)
    groups = [Group([1], [[1]], torch.tensor([-5.0]), torch.tensor([float(advantage)]))]
    found = Objective(0.2, 0.28, 3.0, 0, 0, 0)(Scores(log_probs, None, None), groups, None)["loss"]
    found.backward()
    assert found.item() == pytest.approx(loss)
    assert bool(log_probs.grad) is learns


def test_the_entropy_kl_and_value_terms():
    one = torch.ones(1)
    groups = [Group([1], [[1]], -2 * one, 0 * one, one)]
    found = Objective(0.2, 0.2, None, 0.1, 0.01, 0.5)(Scores(-2 * one, 3 * one, -one), groups, -one)
    assert found["loss"].item() == pytest.approx(-0.1 * 3 + 0.01 * (math.e - 2) + 0.5 * 4)
